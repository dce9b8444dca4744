"""A run that has ended, from its folder, as `train` returned it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.evaluation.comparison import Comparison, Difference
from tether.evaluation.evaluation import Evaluation
from tether.limits.overspending import Overspent
from tether.runs.observer import Run
from tether.storage import folder, metrics_log, policy_file
from tether.storage.evidence import bounded, verdicts_of
from tether.storage.files import reporting_damage
from tether.training.warm_start import Imitation


def evaluation_of(stored: Mapping[str, Any], where: Path) -> Evaluation:
    with reporting_damage(f"the evaluation in {where} is damaged ({{why}})."):
        if against := stored["against"]:
            costs = {name: Difference(**bounded(cost)) for name, cost in against["costs"].items()}
            parts = {"returns": Difference(**bounded(against["returns"])), "verdicts": verdicts_of(against["verdicts"])}
            against = Comparison(**against | parts | {"costs": costs})
        return Evaluation(
            returns=np.array(stored["returns"], float),
            lengths=np.array(stored["lengths"], int),
            costs={name: np.array(sums, float) for name, sums in stored["costs"].items()},
            verdicts=verdicts_of(stored["verdicts"]),
            against=against,
            **{name: stored[name] for name in ("sampled", "cut", "steps", "cut_notice", "failures", "lost")},
        )


def run_in(path: Path, encoder: Any = None) -> Run:
    summary, policy = folder.read_summary(path), policy_file.load(path, encoder=encoder)
    assert summary
    with reporting_damage(f"{path / folder.SUMMARY} is damaged ({{why}})."):
        return Run(
            policy,
            summary["steps"],
            summary["evaluation"] and evaluation_of(summary["evaluation"], path),
            summary["evaluation_steps"],
            summary["stopped"],
            path,
            metrics_log.read(path),
            {name: Overspent(**spent) for name, spent in summary["overspent"].items()},
            summary["imitation"] and Imitation(**summary["imitation"]),
        )
