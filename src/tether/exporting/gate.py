"""Decides from a policy's verdicts whether it may be exported, and which of its evidence the exported files carry."""

import warnings
from typing import NamedTuple

from tether.errors import NotMet
from tether.exporting.metadata import LIMITS_NOT_SHOWN, Metadata
from tether.policy.policy import Policy
from tether.runs.recheck import recheck
from tether.runs.terminal import escaped, print_notice
from tether.storage import plant_record, policy_file
from tether.storage.evidence import Evidence

_FORCE_ADVICE = "To export it anyway, add --force (in Python, force=True)."


class _PlantCheck(NamedTuple):
    """The result of checking whether the plant has changed since the policy was evaluated."""

    evidence: Evidence  # the part of the policy's evidence that still holds
    note: str  # a sentence for the exported file


def approve(policy: Policy, *, require_met: bool, force: bool) -> Metadata:
    """Check that the policy may be exported, and return the metadata for its files.

    A policy that may be exported, but is not shown to meet its limits or is worse than its start, causes a warning.

    Raises:
        NotMet: If the policy may not be exported.
    """
    evidence = policy.evidence or Evidence()
    if require_met:
        _require_every_limit_met(evidence)
        _require_not_worse(evidence, advice="Such a policy never passes --require-met.")
    if not force:
        _require_no_limit_violated(evidence)
        _require_not_worse(evidence, advice=_FORCE_ADVICE)

    plant_note = None
    if evidence.episodes:
        plant_check = _check_plant(policy, require_met)
        evidence = plant_check.evidence
        plant_note = plant_check.note

    if evidence.shortfalls:
        _warn(f"{LIMITS_NOT_SHOWN}, and is exported anyway.{_shortfall_lines(evidence)}")
    if evidence.comparison and evidence.is_worse:
        _warn(f"this policy is exported anyway. {escaped(evidence.comparison.message)}")
    return Metadata.of(policy, evidence, plant_note)


def _shortfall_lines(evidence: Evidence) -> str:
    """A new line for each limit that is not shown to be met, to follow a message."""
    return "".join(f"\n{escaped(line)}" for line in evidence.shortfalls)


def _warn(message: str) -> None:
    # From `approve`, this level is the line that called `tether.export`.
    warnings.warn(message, stacklevel=5)


def _require_every_limit_met(evidence: Evidence) -> None:
    if not evidence.limits:
        raise NotMet("nothing was written: this policy carries no limits, so none is shown to be met.")
    if evidence.shortfalls:
        raise NotMet(f"nothing was written: {LIMITS_NOT_SHOWN}.{_shortfall_lines(evidence)}")


def _require_no_limit_violated(evidence: Evidence) -> None:
    if any(verdict.status == "violated" for verdict in evidence.verdicts.values()):
        raise NotMet(f"nothing was written: this policy breaks a limit. {_FORCE_ADVICE}{_shortfall_lines(evidence)}")


def _require_not_worse(evidence: Evidence, advice: str) -> None:
    if evidence.comparison and evidence.is_worse:
        raise NotMet(
            f"nothing was written: this policy is worse than the controller that it started from. {advice}\n"
            f"{escaped(evidence.comparison.message)}"
        )


def _check_plant(policy: Policy, require_met: bool) -> _PlantCheck:
    """Drop the evaluation if the plant has changed. With `require_met`, a change is an error.

    The details are shown only to the user, and are kept out of the note. They may quote an argument of the environment,
    which may be a password.
    """
    result = recheck(policy, print_notice)
    if result.changes:
        changes = escaped(plant_record.changed_message(result.changes))
        run = policy_file.run_of(policy.path) if policy.path else None
        assert run, "a change can be found only by comparing with a run's folder"
        advice = plant_record.changed_advice(run)
        if require_met:
            raise NotMet(f"nothing was written: {changes} {advice}")
        _warn(f"{changes} Its evaluation no longer holds, and is left out. {advice}")
        note = "WARNING: the plant has changed since this policy was evaluated."
        return _PlantCheck(evidence=policy.evidence.with_evaluation(None), note=note)
    if result.skipped:
        print_notice(f"note: the plant was not rechecked for changes since training: {result.skipped}.")
        note = "The plant was not rechecked for changes when this was exported."
    else:
        note = "The plant was rechecked when this was exported, and no change was found."
    return _PlantCheck(evidence=policy.evidence, note=note)
