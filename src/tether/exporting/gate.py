"""Decides whether a policy may be exported, and with which of its evidence."""

import warnings

from tether.errors import NotMet
from tether.exporting.metadata import NOT_SHOWN, Metadata
from tether.policy.policy import Policy
from tether.runs.recheck import recheck
from tether.runs.terminal import escaped, print_notice
from tether.storage import plant_record, policy_file
from tether.storage.evidence import Evidence

_FORCE = "To export it all the same, add --force (in Python, force=True)."


def cleared(policy: Policy, *, require_met: bool, force: bool) -> Metadata:
    """What the exported files are to say. It warns of whatever falls short and is let through.

    Raises:
        NotMet: If the policy may not be exported.
    """
    evidence = policy.evidence or Evidence()
    if require_met:
        _require_met(evidence)
    if not force:
        _refuse_failure(evidence)
    plant_check = None
    if evidence.episodes:
        evidence, plant_check = _rechecked(policy, require_met)
    if evidence.shortfalls:
        _warn(f"{NOT_SHOWN}, and is exported all the same.{_details(evidence)}")
    if evidence.comparison and evidence.is_worse:
        _warn(f"this policy is exported all the same. {escaped(evidence.comparison.message)}")
    return Metadata.of(policy, evidence, plant_check)


def _details(evidence: Evidence) -> str:
    return "".join(f"\n{escaped(line)}" for line in evidence.shortfalls)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _require_met(evidence: Evidence) -> None:
    if not evidence.limits:
        raise NotMet("nothing was written: this policy carries no limits, so none is shown to be met.")
    if evidence.shortfalls:
        raise NotMet(f"nothing was written: {NOT_SHOWN}.{_details(evidence)}")
    _refuse_worse(evidence, "Such a policy never passes --require-met.")


def _refuse_failure(evidence: Evidence) -> None:
    if any(verdict.status == "violated" for verdict in evidence.verdicts.values()):
        raise NotMet(f"nothing was written: this policy breaks a limit. {_FORCE}{_details(evidence)}")
    _refuse_worse(evidence, _FORCE)


def _refuse_worse(evidence: Evidence, cure: str) -> None:
    if evidence.comparison and evidence.is_worse:
        raise NotMet(
            f"nothing was written: this policy is worse than the controller that it started from. {cure}\n"
            f"{escaped(evidence.comparison.message)}"
        )


def _rechecked(policy: Policy, require_met: bool) -> tuple[Evidence, str]:
    """The evidence that still holds, and a line for the file. Why a check failed may quote an argument, so the file
    is not told that.
    """
    found = recheck(policy, print_notice)
    if found.changes:
        changed = escaped(plant_record.has_changed(found.changes))
        run = policy.path and policy_file.run_of(policy.path)
        assert run
        if require_met:
            raise NotMet(f"nothing was written: {changed} {plant_record.way_forward(run)}")
        _warn(f"{changed} Its evaluation no longer holds, and is left out. {plant_record.way_forward(run)}")
        return policy.evidence.judged(None), "WARNING: the plant has changed since this policy was evaluated."
    if found.skipped:
        print_notice(f"note: the plant was not rechecked for changes since training: {found.skipped}.")
        return policy.evidence, "The plant was not rechecked for changes when this was exported."
    return policy.evidence, "The plant was rechecked when this was exported, and no change was found."
