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
# With no limits, the last policy is compared with earlier ones only if its return has fallen by this share of their
# best, and only as far as this many steps pay for.
_FALL, _MOST_SELECTION_STEPS = 0.03, 50_000


class Shipped(NamedTuple):
    choice: Choice
    evaluation: Evaluation | None
    selection_steps: int = 0


def unchecked(trainer: Trainer) -> Shipped:
    """The last policy; under limits, the best by its training costs, sampling as it did when they were measured."""
    limited = bool(trainer.plan.limits)
    if limited and trainer.candidates:
        return Shipped(Choice(trainer.candidates[0].controller, trainer.candidates[0].steps, True), None)
    return Shipped(Choice(trainer.controller, trainer.progress.steps, limited), None)


def ship(trainer: Trainer, stop: Callable[[], bool]) -> Shipped:
    plan, choice = trainer.plan, unchecked(trainer).choice
    options, count = plan.options, plan.options.eval_episodes
    if count == 0:
        return Shipped(choice, None)
    player = Player(trainer.batch, trainer.controller, options.seed, trainer.environment.cap, stop)
    estimate = trainer.placement.get(trainer.learner.objective.estimate)
    length, steps = float(estimate.length), selection.SELECTION_SHARE * options.steps
    if plan.limits:
        # Fixed before any verdict episode is played: looking first and playing on would spoil the confidence.
        count = count or selection.verdict_episodes(VERDICT_SHARE * options.steps, length)
        worthwhile = True
    else:
        count = count or USUAL_EPISODES
        steps = min(selection.SELECTION_SHARE * trainer.progress.steps, _MOST_SELECTION_STEPS)
        worthwhile = steps / length >= USUAL_EPISODES and _has_fallen(trainer, float(estimate.per_episode[0]))
    if worthwhile and trainer.environment.fixed_copies != 1:
        choice = selection.select(player, _choices(trainer), plan.limits, steps / length, count)
    spent = player.steps
    played = player.play(choice.controller, count, sample=choice.sample, stream=Stream.VERDICT)
    return Shipped(choice, Evaluation.of(played, plan.limits, choice.sample), spent)


def _has_fallen(trainer: Trainer, reward: float) -> bool:
    return any(x.reward - reward > _FALL * abs(x.reward) for x in trainer.candidates)


def _choices(trainer: Trainer) -> list[Choice]:
    """The last policy first. Only under limits may sampling be the better way to act."""
    policies = {trainer.progress.steps: trainer.controller} | {x.steps: x.controller for x in trainer.candidates}
    ways = (False, True) if trainer.plan.limits else (False,)
    return [Choice(controller, steps, sample) for steps, controller in policies.items() for sample in ways]
