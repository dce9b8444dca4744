"""A run's `verdict.safetensors`: the episodes of its latest test, so that resuming continues that test."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from tether.evaluation.episodes import Episodes
from tether.evaluation.final_evaluation import FinalResult, SequentialTest, VerdictHistory
from tether.evaluation.selection import PolicyChoice
from tether.evaluation.verdict import Verdict
from tether.maths.confidence import RISK
from tether.policy.controller import weights_digest
from tether.policy.policy import Policy
from tether.storage import folder, policy_file
from tether.storage.files import (
    atomic_write,
    checksum,
    is_number,
    is_text,
    read_arrays,
    reporting_damage,
    require_entries,
)

NAME = "verdict.safetensors"
VERSION = 1
# The name of each array in the file, by its field in `Episodes`.
_ARRAYS = {
    "totals": "sums",
    "lengths": "lengths",
    "cut": "cut",
    "uncounted": "uncounted",
    "traces": "traces",
    "numbers": "numbers",
    "env_indices": "environments",
    "turns": "turns",
    "openings": "first_observations",
    "failures": "failures",
}


def save(test: SequentialTest, claims: list[Any], run: Path) -> None:
    arrays = {name: np.ascontiguousarray(getattr(test.episodes, field)) for field, name in _ARRAYS.items()}
    description = {"version": VERSION, "weights": test.weights, "sample": test.sample, "risk": test.risk}
    description["claims"] = claims
    description["checksum"] = checksum(arrays, json.dumps(description))
    with atomic_write(run / NAME) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"tether": json.dumps(description)}))


def load(run: Path, claims: list[Any]) -> SequentialTest | None:
    """None if there is no test of these `claims`."""
    path = run / NAME
    if not path.exists():
        return None
    with reporting_damage(
        f"{path} is damaged ({{why}}). Remove it to go on; the next verdict is then a new, stricter test."
    ):
        arrays, description, _ = read_arrays(path, VERSION)
        if description.pop("checksum") != checksum(arrays, json.dumps(description)):
            raise ValueError("its checksum is wrong")
        require_entries(description, weights=is_text, risk=lambda risk: is_number(risk) and 0 < risk <= RISK)
        if description["claims"] != claims:
            return None
        episodes = Episodes(**{field: arrays[name] for field, name in _ARRAYS.items()})
        return SequentialTest(description["weights"], description["sample"], description["risk"], episodes)


class StoredEvidence(NamedTuple):
    """What a run's folder shows of its last evaluation: the test, the policy, and the run's summary at the time."""

    test: SequentialTest | None = None
    policy: Policy | None = None
    summary: dict[str, Any] | None = None

    @staticmethod
    def read(run: Path, encoder: Any, claims: list[Any]) -> "StoredEvidence":
        """Only what bears on these `claims`. See `Evidence.claims`."""
        test = load(run, claims)
        summary = folder.read_summary(run)
        if not (summary and summary.get("evaluation") and (run / policy_file.NAME).exists()):
            return StoredEvidence(test)
        policy = policy_file.load(run, encoder=encoder)
        if not policy.evidence or policy.evidence.claims != claims:
            return StoredEvidence(test)
        return StoredEvidence(test, policy, summary)

    def history(self, risk: float, updates: int | None) -> VerdictHistory:
        """For a run that has made so many `updates`. If it has learned nothing since, its policy is not chosen anew."""
        if not (self.policy and self.summary and self.summary.get("updates") == updates):
            return VerdictHistory(risk, self.test)
        steps = self.summary.get("policy_steps", self.summary["steps"])
        choice = PolicyChoice(self.policy.controller, steps, self.policy.samples)
        return VerdictHistory(risk, self.test, choice, self.summary["evaluation"]["episodes"])

    def upheld(self, shipped: FinalResult) -> FinalResult:
        """Where the new episodes are too few to repeat what was shown of the same weights, that verdict stays."""
        choice, evaluation, policy = shipped.choice, shipped.evaluation, self.policy
        if not (evaluation and policy):
            return shipped
        if (policy.digest(), policy.samples) != (weights_digest(choice.controller), choice.sample):
            return shipped
        verdicts = {name: _stronger(policy.verdicts.get(name), new) for name, new in evaluation.verdicts.items()}
        return shipped._replace(evaluation=dataclasses.replace(evaluation, verdicts=verdicts))


def _stronger(old: Verdict | None, new: Verdict) -> Verdict:
    if old is None or old.status == "undecided":
        return new
    if old.status == "violated":
        # One breach of never stands for good, and otherwise only more episodes can overturn it.
        never = new.chance == 0 or (new.chance is None and new.at_most == 0 and old.lower >= 0)
        return old if new.status != "violated" and (never or new.episodes <= old.episodes) else new
    if old.worst_case not in (None, new.worst_case):
        # The proof rested on a worst case that has been withdrawn.
        return new
    if new.chance is not None:
        mean_is_inside = new.mean <= new.chance
    else:
        mean_is_inside = new.mean <= new.at_most if new.at_most is not None else new.mean >= (new.at_least or 0)
    only_short = new.more_episodes is not None and mean_is_inside
    return old if only_short and (old.status == "met" or new.episodes < old.episodes) else new
