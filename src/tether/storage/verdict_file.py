"""A run's `verdict.safetensors`, and what a resumed run takes over from its last evaluation.

The file holds the episodes of the latest statistical test of the limits. Resuming adds episodes to that test, because a
new test of the same policy would be a second chance of falsely calling a limit `met`. The `risk` is the allowed chance
of that error, and the `claims` are what is tested: the time limit, and each limit with its cost.
"""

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
from tether.storage.array_files import checksum, read_arrays
from tether.storage.files import atomic_write, reporting_damage
from tether.storage.validation import is_number, is_text, require_entries

NAME = "verdict.safetensors"
VERSION = 1
# Each field of `Episodes`, and the name of its array in the file.
_ARRAYS = {
    "totals": "sums",
    "lengths": "lengths",
    "cut": "cut",
    "uncounted": "uncounted",
    "traces": "traces",
    "margins": "margins",
    "numbers": "numbers",
    "env_indices": "environments",
    "turns": "turns",
    "first_observation_hashes": "first_observations",
    "failures": "failures",
    "interventions": "interventions",
}


def save(test: SequentialTest, claims: list[Any], run: Path) -> None:
    arrays = {name: np.ascontiguousarray(getattr(test.episodes, field)) for field, name in _ARRAYS.items()}
    description = {
        "version": VERSION,
        "weights": test.weights,
        "sample": test.sample,
        "risk": test.risk,
        "claims": claims,
    }
    description["checksum"] = checksum(arrays, json.dumps(description))
    with atomic_write(run / NAME) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"tether": json.dumps(description)}))


def load(run: Path, claims: list[Any]) -> SequentialTest | None:
    """Return the run's latest test, or None if it has no test of these `claims`."""
    path = run / NAME
    if not path.exists():
        return None
    advice = "Remove it to go on; the next verdict is then a new, stricter test."
    with reporting_damage(f"{path} is damaged ({{why}}). {advice}"):
        file = read_arrays(path, VERSION)
        description = file.description
        stored_checksum = description.pop("checksum")
        if stored_checksum != checksum(file.arrays, json.dumps(description)):
            raise ValueError("its checksum is wrong")
        require_entries(description, weights=is_text, risk=lambda risk: is_number(risk) and 0 < risk <= RISK)
        if description["claims"] != claims:
            return None
        fields: dict[str, Any] = {field: file.arrays[name] for field, name in _ARRAYS.items()}
        return SequentialTest(
            weights=description["weights"],
            sample=description["sample"],
            risk=description["risk"],
            episodes=Episodes(**fields),
        )


class StoredEvidence(NamedTuple):
    """What a run's folder holds of its last evaluation: the test, the evaluated policy, and `summary.json`."""

    test: SequentialTest | None = None
    policy: Policy | None = None
    summary: dict[str, Any] | None = None

    @staticmethod
    def read(run: Path, encoder: Any, claims: list[Any], fallback: Any = None) -> "StoredEvidence":
        """Read only the parts that are about these `claims`, and about this `fallback` if a guard has one."""
        has_fallback = fallback and (run / policy_file.NAME).exists()
        if has_fallback and not policy_file.has_same_fallback(policy_file.read(run, encoder), fallback):
            return StoredEvidence()
        test = load(run, claims)
        summary = folder.read_summary(run)
        if not (summary and summary.get("evaluation") and (run / policy_file.NAME).exists()):
            return StoredEvidence(test=test)
        policy = policy_file.read(run, encoder)
        if not policy.evidence or policy.evidence.claims != claims:
            return StoredEvidence(test=test)
        return StoredEvidence(test=test, policy=policy, summary=summary)

    def history(self, risk: float, updates: int | None) -> VerdictHistory:
        """Return what the next evaluation starts from, for a run that has now made `updates` updates.

        If the run has made no update since the stored evaluation, it keeps that policy, and skips checkpoint selection.
        """
        if not (self.policy and self.summary and self.summary.get("updates") == updates):
            return VerdictHistory(risk=risk, test=self.test)
        choice = PolicyChoice(
            controller=self.policy.controller,
            steps=self.summary.get("policy_steps", self.summary["steps"]),
            sample=self.policy.samples,
        )
        return VerdictHistory(risk=risk, test=self.test, choice=choice, episodes=self.summary["evaluation"]["episodes"])

    def with_stronger_verdicts(self, result: FinalResult) -> FinalResult:
        """Keep each stored verdict on the same policy that the new evaluation has too few episodes to overturn."""
        if not (result.evaluation and self.policy):
            return result
        same_weights = self.policy.digest() == weights_digest(result.choice.controller)
        if not same_weights or self.policy.samples != result.choice.sample:
            return result
        verdicts = {
            name: _stronger_verdict(self.policy.verdicts.get(name), new)
            for name, new in result.evaluation.verdicts.items()
        }
        return result._replace(evaluation=dataclasses.replace(result.evaluation, verdicts=verdicts))


def _stronger_verdict(old: Verdict | None, new: Verdict) -> Verdict:
    if old is None or old.status == "undecided":
        return new

    if old.status == "violated":
        if new.status == "violated":
            return new
        # If no episode may go beyond the bound, one that did stands for good. Otherwise more episodes can overturn it.
        allows_no_breach = new.chance == 0 or (new.chance is None and new.at_most == 0 and old.lower >= 0)
        return old if allows_no_breach or new.episodes <= old.episodes else new

    # The old verdict is `met` or `likely`.
    if old.worst_case not in (None, new.worst_case):
        # Its proof assumed a worst possible cost that no longer applies.
        return new
    # `more_episodes` is about how many more would decide or prove the limit, or None if none are advised.
    only_lacks_episodes = new.more_episodes is not None and _mean_is_within_limit(new)
    if only_lacks_episodes and (old.status == "met" or new.episodes < old.episodes):
        return old
    return new


def _mean_is_within_limit(verdict: Verdict) -> bool:
    if verdict.chance is not None:
        return verdict.mean <= verdict.chance
    if verdict.at_most is not None:
        return verdict.mean <= verdict.at_most
    return verdict.mean >= (verdict.at_least or 0)
