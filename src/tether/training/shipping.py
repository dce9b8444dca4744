"""After training: settles which policy the run returns, and evaluates it."""

from collections.abc import Callable
from typing import NamedTuple

from tether.envs.seeds import Stream
from tether.limits.objective import VERDICT_SHARE
from tether.training import selection
from tether.training.evaluation import Evaluation, Player
from tether.training.loop import Trainer
from tether.training.selection import Choice

USUAL_EPISODES = 20


class Shipped(NamedTuple):
    choice: Choice
    evaluation: Evaluation | None
    selection_steps: int = 0


def unchecked(trainer: Trainer) -> Shipped:
    """The last policy; under limits, the best by its training costs, sampling as it did when they were measured."""
    if trainer.candidates:
        return Shipped(Choice(trainer.candidates[0].controller, trainer.candidates[0].steps, True), None)
    return Shipped(Choice(trainer.controller, trainer.progress.steps, bool(trainer.plan.limits)), None)


def ship(trainer: Trainer, stop: Callable[[], bool]) -> Shipped:
    plan, choice = trainer.plan, unchecked(trainer).choice
    options, count = plan.options, plan.options.eval_episodes
    if count == 0:
        return Shipped(choice, None)
    player = Player(trainer.batch, trainer.controller, options.seed, trainer.environment.cap, stop)
    if plan.limits:
        length = float(trainer.placement.get(trainer.learner.objective.estimate.length))
        # Fixed before any verdict episode is played: looking first and playing on would spoil the confidence.
        count = count or selection.verdict_episodes(VERDICT_SHARE * options.steps, length)
        if trainer.environment.fixed_copies != 1:
            policies = {trainer.progress.steps: trainer.controller} | {
                x.steps: x.controller for x in trainer.candidates
            }
            choices = [Choice(policies[steps], steps, sample) for steps in policies for sample in (False, True)]
            episodes = selection.SELECTION_SHARE * options.steps / length
            choice = selection.select(player, choices, plan.limits, episodes, count)
    spent = player.steps
    played = player.play(choice.controller, count or USUAL_EPISODES, sample=choice.sample, stream=Stream.VERDICT)
    return Shipped(choice, Evaluation.of(played, plan.limits, choice.sample), spent)
