"""Prints the result of `train`, `resume` or `eval` as a short summary in two columns.

    return: -16.08 ± 6.12   over 299 episodes of 60 steps
    scorch: met             0 of 299 episodes had any cost, so its chance is under 1%; the limit is never
    energy: met             mean 4.406 per episode; the limit is 5
    comparison: better      the return is 9.66 higher than that of thermostat
    files: runs/heater      trained for 29,880 steps

Scripts look for "NAME: STATUS" at the start of a line. Any caveat to a line is indented below it.
"""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tether.errors import counted
from tether.evaluation.comparison import START_IS_KEPT, Comparison
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.guard_use import WITH_FALLBACK
from tether.evaluation.search import Search
from tether.evaluation.verdict import NEGATIVE_COST_NOTE, Verdict, shown_chance
from tether.limits.limit import Limit, percent
from tether.runs.observer import Run
from tether.runs.terminal import encodable, format_number, print_output, split_lines

# A longer heading, such as one with a long path, does not push the second column of the other rows to the right.
_MAX_ALIGNED_WIDTH = 40
_COLUMN_GAP = "   "
_INDENT = "  "

_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")
# These sentences are routine in a `met` verdict, and do not qualify it. Any sentence that is not listed is shown.
_ROUTINE_SENTENCE = re.compile(rf"No test can show|(The w|W)orst episode|{WITH_FALLBACK}")


class _Row(NamedTuple):
    heading: str
    detail: str
    notes: Sequence[str] = ()


def print_evaluation(evaluation: Evaluation, verbose: bool, replay_command: str = "") -> None:
    """`replay_command` plays a case that a search found, once `--case` is added to it."""
    _print_rows(_evaluation_rows(evaluation, verbose, replay_command))


def print_run(run: Run, verbose: bool) -> None:
    replay_command = shlex.join(["tether", "eval", str(run.folder)])
    rows = _evaluation_rows(run.evaluation, verbose, replay_command) if run.evaluation else []
    comparison = run.evaluation.against if run.evaluation else None
    if comparison and comparison.message.startswith(START_IS_KEPT):
        print_output(_SENTENCE_BREAK.split(comparison.message)[0])
    if run.policy.gains:
        detail = "as those of a PID controller, for slow changes"
        rows.append(_Row(heading="gains:", detail=detail, notes=str(run.policy.gains).splitlines()))
    _print_rows([*rows, _files_row(run, verbose)])
    if run.evaluation and any(verdict.status == "violated" for verdict in run.evaluation.verdicts.values()):
        print_output("No policy that was found met the limits. This one came nearest.")


def _print_rows(rows: list[_Row]) -> None:
    # Headings are measured as they will be printed, because escaping a character or spelling it in ASCII widens it.
    headings = [encodable(row.heading, sys.stdout) for row in rows]
    width = max((len(heading) for heading in headings if len(heading) <= _MAX_ALIGNED_WIDTH), default=0)
    lines = []
    for heading, row in zip(headings, rows, strict=True):
        lines.append(heading.ljust(width) + _COLUMN_GAP + row.detail)
        lines += [_INDENT + note for note in row.notes]
    print_output(*lines)


def _evaluation_rows(evaluation: Evaluation, verbose: bool, replay_command: str) -> list[_Row]:
    rows = [_return_row(evaluation, verbose)]
    rows += [_verdict_row(verdict, evaluation.risk, verbose) for verdict in evaluation.verdicts.values()]
    if evaluation.guard:
        rows.append(_Row(heading="guard:", detail=str(evaluation.guard)))
    if evaluation.search:
        rows += _search_rows(evaluation.search, replay_command)
    if evaluation.against:
        rows.append(_comparison_row(evaluation.against, evaluation.verdicts, verbose))
    return rows


def _search_rows(search: Search, replay_command: str) -> list[_Row]:
    rows = [_Row(heading="search:", detail=f"it stopped, because {search.failure}")] if search.failure else []
    for name, case in search.cases.items():
        notes = [*case.value_lines, f"To play it again: {replay_command} --case {case.code}"]
        rows.append(_Row(heading=f"search for {name}:", detail=search.headline(name), notes=notes))
    return rows


def _return_row(evaluation: Evaluation, verbose: bool) -> _Row:
    mean = format_number(evaluation.mean_return)
    std = format_number(evaluation.returns.std(), digits=3)
    mean_length = round(float(evaluation.lengths.mean()))
    detail = f"over {counted(len(evaluation.returns), 'episode')} of {counted(mean_length, 'step')}"
    if evaluation.controller:
        detail += f", by {evaluation.controller}"
    elif evaluation.sampled:
        detail += ", acting by sampling"
    elif verbose:
        detail += ", acting deterministically"

    notes = []
    if evaluation.cut:
        notes.append(evaluation.cut_notice)
    if evaluation.failures:
        failed = counted(evaluation.failures, "environment")
        notes.append(f"{failed} failed and had to be replaced, which lost {counted(evaluation.lost, 'episode')}.")
    return _Row(heading=f"return: {mean} ± {std}", detail=detail, notes=notes)


def _verdict_row(verdict: Verdict, risk: float, verbose: bool) -> _Row:
    is_brief = verdict.status == "met" and not verbose
    notes = _qualifications(verdict.message) if is_brief else [verdict.message]
    return _Row(heading=f"{verdict.name}: {verdict.status}", detail=_describe_cost(verdict, risk), notes=notes)


def _describe_cost(verdict: Verdict, risk: float) -> str:
    """Say what was measured, and what the limit allows."""
    limit = Limit(
        name=verdict.name,
        at_most=verdict.at_most,
        at_least=verdict.at_least,
        chance=verdict.chance,
        per=verdict.per,  # type: ignore[arg-type]
        of=verdict.of,  # type: ignore[arg-type]
    )
    # A ceiling of 0 means never, unless the cost can be negative. Then it bounds the mean like any other ceiling.
    cost_can_be_negative = verdict.mean < 0 or NEGATIVE_COST_NOTE in verdict.message
    means_never = verdict.at_most == 0 and not cost_can_be_negative
    if verdict.chance is not None or means_never:
        breaches = round(verdict.share_over * verdict.episodes)
        allowed = percent(verdict.chance) if verdict.chance else "never"
        count = f"{breaches:,} of {counted(verdict.episodes, 'episode')} had {limit.breach}"
        if not verdict.chance and verdict.status == "met":
            count += f", so its chance is under {shown_chance(verdict.episodes, risk)}"
        return f"{count}; the limit is {allowed}"
    kind = "limit" if verdict.at_least is None else "floor"
    return f"mean {limit.format_cost(verdict.mean)} per {verdict.per}; the {kind} is {limit.bound:.12g}"


def _comparison_row(comparison: Comparison, own_verdicts: dict[str, Verdict], verbose: bool) -> _Row:
    baseline = comparison.name.removeprefix("the controller ")
    difference = comparison.returns.mean - comparison.returns.other
    if difference == 0:
        detail = f"the return is the same as that of {baseline}"
    else:
        direction = "higher" if difference > 0 else "lower"
        detail = f"the return is {format_number(abs(difference), digits=3)} {direction} than that of {baseline}"

    # Infinite bounds mean that the episodes could not be compared at all.
    returns_are_even = comparison.returns.status == "undecided" and math.isfinite(comparison.returns.upper)
    if returns_are_even and difference != 0:
        detail += ", which may be chance"
    # Limits count before the return, so this may be why a policy with a lower return is better.
    broken_by_baseline = _violated(comparison.verdicts)
    if broken_by_baseline:
        detail += f"; {baseline} breaks the limit on {', '.join(broken_by_baseline)}"

    # That the start was kept is said before the rows.
    message = comparison.message
    if message.startswith(START_IS_KEPT):
        _, message = _SENTENCE_BREAK.split(message, maxsplit=1)
    any_violated = broken_by_baseline or _violated(own_verdicts)
    is_plainly_even = comparison.status == "undecided" and returns_are_even and not any_violated
    if verbose:
        notes = split_lines(comparison, [comparison.name, *comparison.costs])
    elif comparison.status == "better" or is_plainly_even:
        notes = _qualifications(message)
    else:
        notes = [message]
    return _Row(heading=f"comparison: {comparison.status}", detail=detail, notes=notes)


def _violated(verdicts: dict[str, Verdict]) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict.status == "violated"]


def _qualifications(message: str) -> list[str]:
    """Join a message's caveats into at most one note. Its first sentence is left out, as the row says the same."""
    later_sentences = _SENTENCE_BREAK.split(message)[1:]
    qualifications = [sentence for sentence in later_sentences if not _ROUTINE_SENTENCE.match(sentence)]
    return [" ".join(qualifications)] if qualifications else []


def _files_row(run: Run, verbose: bool) -> _Row:
    detail = f"trained for {run.steps:,} steps"
    notes = []
    if run.stopped == "target_return":
        detail += ", stopping at the target return"
    elif run.stopped == "interrupted":
        detail += ", until interrupted"
        if run.folder:
            notes.append(f"Continue with: tether resume {run.folder}")
    if verbose:
        if run.evaluation_steps:
            detail += f"; evaluation took {run.evaluation_steps:,} more"
        notes += [f"in training, {name}: {breaches}" for name, breaches in run.overspent.items()]
    return _Row(heading=f"files: {run.folder or 'none'}", detail=detail, notes=notes)
