"""Reads the results of a finished run back from its folder, as the objects that `train` returned."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.evaluation.comparison import Comparison, Difference
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.final_evaluation import FinalResult
from tether.evaluation.guard_use import GuardUse
from tether.evaluation.search import Search
from tether.limits.overspending import Overspent
from tether.policy.controller import weights_digest
from tether.runs.observer import Run
from tether.storage import folder, metrics_log, policy_file
from tether.storage.evidence import verdicts_of, with_infinite_bounds
from tether.storage.files import reporting_damage
from tether.storage.verdict_file import StoredEvidence
from tether.training.warm_start import Imitation


def read_run(path: Path, encoder: Any = None) -> Run:
    """Read the run in the folder `path`. A network with an encoder needs that `encoder` again."""
    summary = folder.read_summary(path)
    policy = policy_file.read(path, encoder)
    assert summary
    with reporting_damage(f"{path / folder.SUMMARY} is damaged ({{why}})."):
        return Run(
            policy=policy,
            steps=summary["steps"],
            evaluation=evaluation_of(summary["evaluation"], path) if summary["evaluation"] else None,
            evaluation_steps=summary["evaluation_steps"],
            stopped=summary["stopped"],
            folder=path,
            metrics=metrics_log.read(path),
            overspent={name: Overspent(**fields) for name, fields in summary["overspent"].items()},
            imitation=Imitation(**summary["imitation"]) if summary["imitation"] else None,
        )


def evaluation_of(stored: Mapping[str, Any], where: Path) -> Evaluation:
    """Rebuild an evaluation from its JSON form. If that is damaged, the error names `where`."""
    with reporting_damage(f"the evaluation in {where} is damaged ({{why}})."):
        return Evaluation(
            returns=np.array(stored["returns"], float),
            lengths=np.array(stored["lengths"], int),
            costs={name: np.array(values, float) for name, values in stored["costs"].items()},
            verdicts=verdicts_of(stored["verdicts"]),
            against=_comparison_of(stored["against"]) if stored["against"] else None,
            sampled=stored["sampled"],
            cut=stored["cut"],
            steps=stored["steps"],
            cut_notice=stored["cut_notice"],
            failures=stored["failures"],
            lost=stored["lost"],
            guard=GuardUse(**stored["guard"]) if stored.get("guard") else None,
            search=Search.from_json(stored["search"]) if stored.get("search") else None,
        )


def _comparison_of(stored: Mapping[str, Any]) -> Comparison:
    return Comparison(
        name=stored["name"],
        status=stored["status"],
        message=stored["message"],
        episodes=stored["episodes"],
        returns=Difference(**with_infinite_bounds(stored["returns"])),
        costs={name: Difference(**with_infinite_bounds(cost)) for name, cost in stored["costs"].items()},
        verdicts=verdicts_of(stored["verdicts"]),
    )


def with_earlier_comparison(result: FinalResult, earlier: StoredEvidence) -> FinalResult:
    """Keep the stored comparison with a baseline, if a resumed run ends with the same policy as before.

    A new comparison replaces the stored one only if it is with the same baseline, over at least as many episodes.
    """
    policy = earlier.policy
    summary = earlier.summary
    if not (result.evaluation and policy and policy.path and summary and summary["evaluation"].get("against")):
        return result
    if policy.digest() != weights_digest(result.choice.controller) or policy.samples != result.choice.sample:
        return result
    old = evaluation_of(summary["evaluation"], policy.path).against
    new = result.evaluation.against
    if old and new and new.name == old.name and new.episodes >= old.episodes:
        return result
    return result._replace(evaluation=dataclasses.replace(result.evaluation, against=old))
