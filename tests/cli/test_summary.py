"""The summary that `train`, `resume` and `eval` print is short, but hides nothing that would mislead."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
from policies import make
from toys import Bandit

import tether
from tether.cli import summary
from tether.evaluation.comparison import Comparison, Difference
from tether.limits.overspending import Overspent

SCORCH = tether.Verdict(
    name="scorch",
    status="met",
    at_most=0.0,
    per="episode",
    mean=0.0,
    lower=0.0,
    upper=0.01,
    worst=0.0,
    share_over=0.0,
    episodes=299,
    more_episodes=None,
    message="No episode had any cost.",
)
ENERGY = dataclasses.replace(SCORCH, name="energy", at_most=5.0, mean=4.271, message="The mean is below the limit.")
HIGHER_RETURN = Difference(status="better", mean=-15.32, other=-24.92, lower=8.0, upper=11.2, message="Row of returns.")
EVEN_RETURN = dataclasses.replace(HIGHER_RETURN, status="undecided", other=-15.0, lower=-1.0, upper=0.4)
BETTER = Comparison(
    name="the controller thermostat",
    status="better",
    message="The reason for the comparison.",
    episodes=299,
    returns=HIGHER_RETURN,
    costs={},
    verdicts={},
)


def make_evaluation(*verdicts, **fields):
    """The returns have a mean of -15.32 and a standard deviation of 5.74."""
    evaluation = tether.Evaluation(
        returns=np.array([-15.32 - 5.74, -15.32 + 5.74]),
        lengths=np.array([60, 60]),
        costs={},
        verdicts={verdict.name: verdict for verdict in verdicts},
        sampled=False,
        cut=0,
        steps=120,
    )
    return dataclasses.replace(evaluation, **fields)


def make_run(evaluation, stopped="finished", folder="runs/heater"):
    return tether.Run(
        policy=make(),
        steps=29_952,
        evaluation=evaluation,
        evaluation_steps=120,
        stopped=stopped,
        folder=Path(folder),
        metrics=[],
        overspent={"energy": Overspent(episodes=500, broken=7, excess=0.1)},
    )


@pytest.fixture
def lines_for(capsys):
    """Print the summary of a run or an evaluation, and return its lines."""

    def print_and_read(result, verbose=False):
        print_summary = summary.print_run if isinstance(result, tether.Run) else summary.print_evaluation
        print_summary(result, verbose)
        return capsys.readouterr().out.splitlines()

    return print_and_read


def test_a_good_run_is_one_aligned_line_for_each_fact(lines_for):
    assert lines_for(make_run(make_evaluation(SCORCH, ENERGY, against=BETTER))) == [
        "return: -15.32 ± 5.74   over 2 episodes of 60 steps",
        "scorch: met             0 of 299 episodes had any cost, so its chance is under 1%; the limit is never",
        "energy: met             mean 4.271 per episode; the limit is 5",
        "comparison: better      the return is 9.6 higher than that of thermostat",
        "files: runs/heater      trained for 29,952 steps",
    ]


def test_a_long_path_does_not_move_the_second_column(lines_for):
    lines = lines_for(make_run(make_evaluation(), folder="a" * 60))
    assert lines[0] == "return: -15.32 ± 5.74   over 2 episodes of 60 steps"


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"at_most": None, "at_least": 0.95, "per": "step", "mean": 0.97}, "mean 0.97 per step; the floor is 0.95"),
        ({"at_most": None, "chance": 0.05, "share_over": 3 / 299}, "3 of 299 episodes had any cost; the limit is 5%"),
        (
            {"at_most": 3.5, "chance": 0.0, "of": "peak"},
            "0 of 299 episodes had a step above 3.5, so its chance is under 1%; the limit is never",
        ),
        ({"mean": -2.0}, "mean -2 per episode; the limit is 0"),
    ],
)
def test_each_kind_of_limit_is_described_in_its_own_terms(fields, detail, lines_for):
    verdict = dataclasses.replace(SCORCH, **fields)
    assert lines_for(make_evaluation(verdict))[1].endswith(f"   {detail}")


@pytest.mark.parametrize("status", ["likely", "undecided", "violated"])
def test_a_limit_that_is_not_met_has_its_whole_message(status, lines_for):
    verdict = dataclasses.replace(ENERGY, status=status, message="This is why. This is what to do.")
    _, row, note = lines_for(make_evaluation(verdict))
    assert row.startswith(f"energy: {status} ")
    assert note == "  This is why. This is what to do."


class Countdown(Bandit):
    """The cost `used` is a running total, and the cost `noise` differs between episodes."""

    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {**info, "used": float(self.time), "noise": self.np_random.random()}


def test_a_real_met_verdict_has_a_note_only_if_it_is_qualified(lines_for):
    limits = [
        tether.Limit("nothing", at_most=0),
        tether.Limit("rarely", chance=0.1, cost="nothing"),
        tether.Limit("noise", at_most=8, worst_case=10),
        tether.Limit("used", at_least=3, worst_case=0),
    ]
    evaluation = tether.evaluate(lambda observation: 0, lambda: Countdown(10), limits=limits)
    _, *rows, note = lines_for(evaluation)
    assert [row.partition("  ")[0] for row in rows] == ["nothing: met", "rarely: met", "noise: met", "used: met"]
    assert note.startswith("  ")
    assert "running total" in note


def test_a_met_verdict_keeps_every_qualification(lines_for):
    qualifications = "And the simulator failed in 2 episodes. It holds for the one instance that was played."
    verdict = dataclasses.replace(ENERGY, message=f"{ENERGY.message} {qualifications}")
    assert lines_for(make_evaluation(verdict))[2:] == [f"  {qualifications}"]


def test_cut_and_failed_episodes_are_noted_under_the_return(lines_for):
    _, cut, failed = lines_for(make_evaluation(cut=1, cut_notice="One was cut.", failures=3, lost=2))
    assert cut == "  One was cut."
    assert "3 environments failed" in failed
    assert "lost 2 episodes" in failed


VIOLATED = {"energy": dataclasses.replace(ENERGY, status="violated")}
INCOMPARABLE_RETURN = dataclasses.replace(EVEN_RETURN, lower=-math.inf, upper=math.inf)


@pytest.mark.parametrize(
    ("fields", "has_message"),
    [
        ({"status": "undecided", "returns": EVEN_RETURN}, False),
        ({"status": "undecided", "returns": EVEN_RETURN, "verdicts": VIOLATED}, True),
        ({"status": "undecided", "returns": INCOMPARABLE_RETURN}, True),
        ({"status": "undecided", "returns": HIGHER_RETURN}, True),
        ({"status": "worse"}, True),
    ],
)
def test_a_comparison_has_its_message_unless_it_is_better_or_plainly_even(fields, has_message, lines_for):
    _, row, *notes = lines_for(make_evaluation(against=dataclasses.replace(BETTER, **fields)))
    assert row.startswith(f"comparison: {fields['status']} ")
    assert notes == ([f"  {BETTER.message}"] if has_message else [])


def test_a_policy_that_is_better_despite_a_lower_return_says_why(lines_for):
    lower_return = dataclasses.replace(HIGHER_RETURN, status="worse", other=-10.0)
    comparison = dataclasses.replace(BETTER, returns=lower_return, verdicts=VIOLATED)
    row = lines_for(make_evaluation(against=comparison))[1]
    assert row.endswith("the return is 5.32 lower than that of thermostat; thermostat breaks the limit on energy")


def test_an_interrupted_run_says_how_to_continue(lines_for):
    assert lines_for(make_run(None, stopped="interrupted")) == [
        "files: runs/heater   trained for 29,952 steps, until interrupted",
        "  Continue with: tether resume runs/heater",
    ]


def test_verbose_adds_all_the_reasoning(lines_for):
    text = "\n".join(lines_for(make_run(make_evaluation(SCORCH, ENERGY, against=BETTER)), verbose=True))
    for part in (SCORCH.message, ENERGY.message, BETTER.message, HIGHER_RETURN.message):
        assert part in text
    assert "in training, energy: 7 of 500" in text
    assert "evaluation took 120 more" in text


def test_each_of_the_three_commands_is_brief_unless_it_is_verbose(tether_command, tmp_path):
    settings = "--algo a2c --optimiser adam --steps 64 --hidden 8 --envs 4 --eval-episodes 20 --limit nothing=50%"
    _, output, progress = tether_command("train", "toys:Bandit", *settings.split(), "--verbose", "--out", tmp_path)
    assert "in training, nothing: 0 of" in output
    assert "batches of 4 environments" in progress

    _, output, brief_progress = tether_command("resume", tmp_path)
    assert [line.partition(":")[0] for line in output.splitlines()] == ["return", "nothing", "files"]
    assert 'limit "nothing"' in brief_progress
    assert "batches of" not in brief_progress
    assert "after training" not in brief_progress.lower()

    assert "95% confidence" in tether_command("resume", tmp_path, "--verbose")[1]
    assert "95% confidence" in tether_command("eval", tmp_path, "--verbose")[1]
    assert "95% confidence" not in tether_command("eval", tmp_path)[1]
