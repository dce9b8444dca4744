"""Chooses the structure of a new run's policy, where the user has left that open: its history, and its linear law."""

import contextlib
import dataclasses
from typing import NamedTuple

from tether.envs.checks.delays import Delay, hidden_delay
from tether.envs.environment import Environment
from tether.errors import RunFailed, TetherError
from tether.evaluation.episode_runner import EpisodeRunner, OutOfSteps
from tether.evaluation.evaluation import Contender
from tether.evaluation.statefulness import has_state
from tether.linear.identification import lags_for
from tether.policy.networks import MAX_HISTORY
from tether.runs import controllers
from tether.runs.linear_start import LawFinder, LinearStart
from tether.spaces import TRUE_STATE
from tether.storage.logs import log_reader
from tether.training.plan import Plan

# The search for a delay takes this share of the run's steps, within these bounds. A shorter run is not searched.
_PROBED_SHARE = 0.03
_MIN_PROBED_STEPS = 500
_MAX_PROBED_STEPS = 3000
_MIN_RUN_STEPS = 1000
# A regression on more entries than this would need more steps than a check should take.
_MAX_PROBED_ENTRIES = 64
# Without `track`, a controller is copied as a linear law only if its state moves its action by this share of the
# action's standard deviation. A network imitates any other well enough, and can then improve further than a law can.
_MIN_SHARE_OF_STATE = 0.07

_KEEPS_NETWORK = (
    "track only defines costs here, since the run keeps the network of its starting policy. For integral action, start "
    "from a controller or from nothing."
)


class Structure(NamedTuple):
    """What choosing the structure found, and what that cost."""

    plan: Plan  # its network has a value for `history` and for `linear`
    lines: tuple[str, ...] = ()  # for the user
    linear_start: LinearStart | None = None
    steps: int = 0  # those that count towards the run
    breaches: list[list[float]] = []  # noqa: RUF012


def stored_structure(plan: Plan) -> Structure:
    """The structure of a run that has one already. A policy of an earlier release has no history and no law."""
    network = dataclasses.replace(plan.network, history=plan.network.history or 0, linear=bool(plan.network.linear))
    return Structure(dataclasses.replace(plan, network=network))


def expected_structure(plan: Plan, environment: Environment) -> Plan:
    """The plan with as much of its structure as is known without playing an episode."""
    if plan.network.linear is None and plan.network.track and suits_linear_law(plan, environment):
        return dataclasses.replace(plan, network=dataclasses.replace(plan.network, linear=True))
    return plan


def choose_structure(plan: Plan, environment: Environment) -> Structure:
    if plan.keeps_actor:
        lines = () if plan.network.linear or not plan.network.track else (_KEEPS_NETWORK,)
        return stored_structure(plan)._replace(lines=lines)
    plan = dataclasses.replace(plan, network=plan.network_for(environment))
    structure = _with_law_if_it_suits(plan, environment)
    if not structure.linear_start:
        structure = _with_history_if_needed(structure, environment)
    return structure._replace(plan=_with_true_state_for_critic(structure.plan, environment))


def _with_true_state_for_critic(plan: Plan, environment: Environment) -> Plan:
    """A log has no true state, and a shared critic has no inputs of its own."""
    network = plan.network
    is_plain = not (network.shared or network.critic_only or network.encoder or plan.stored) and plan.logs is None
    if is_plain and not plan.resolved(environment).plays_own_episodes and environment.show_true_state():
        return dataclasses.replace(plan, network=dataclasses.replace(network, critic_only=(TRUE_STATE,)))
    return plan


def suits_linear_law(plan: Plan, environment: Environment) -> bool:
    actions = environment.spaces.actions
    return actions.bounded and not actions.choices and plan.network.entries(environment.spaces).size > 0


def _with_law_if_it_suits(plan: Plan, environment: Environment) -> Structure:
    network = plan.network
    without_law = Structure(dataclasses.replace(plan, network=dataclasses.replace(network, linear=False)))
    if network.linear is False or not (network.linear or network.track or plan.start_from is not None):
        return without_law
    if not (network.linear or suits_linear_law(plan, environment)):
        line = "track only defines costs here. Integral action needs actions that are continuous and have bounds."
        return without_law._replace(lines=(line,) if network.track else ())

    teacher = _teacher_of(plan, environment)
    is_optional = not (network.linear or network.track)
    # A user who gives the network memory, or a log to learn from, has chosen how the controller is to be imitated.
    if is_optional and (network.memory or plan.logs is not None):
        return without_law
    logged = None
    if teacher is None and plan.logs is not None:
        logged = log_reader.read(plan.logs, environment, plan.options.steps).steps

    with contextlib.closing(environment.open(environment.fixed_num_envs or 1)) as batch:
        if is_optional and teacher and not has_state(teacher, batch, _MIN_SHARE_OF_STATE):
            return without_law
        runner = EpisodeRunner(batch, None)
        finder = LawFinder(plan, environment, runner)
        try:
            found = finder.find(teacher, logged)
        except OutOfSteps:
            raise TetherError(
                f"finding a linear law takes more than {plan.options.steps:,} steps. Set steps to more."
            ) from None
    structure = Structure(dataclasses.replace(plan, network=found.network)) if found else without_law
    return structure._replace(linear_start=found, steps=runner.steps, breaches=finder.breaches)


def _teacher_of(plan: Plan, environment: Environment) -> Contender | None:
    if plan.start_from is None:
        return None
    return controllers.as_contender(controllers.open_controller(plan.start_from, plan.network.encoder), environment)


def _with_history_if_needed(structure: Structure, environment: Environment) -> Structure:
    plan = structure.plan
    network = plan.network
    if network.history is not None:
        return structure
    spaces = environment.spaces
    entries = network.entries(spaces)
    is_plain = not (network.memory or network.encoder) and all(leaf.kind != "image" for leaf in spaces.observation)
    delay = None
    is_unknown = not environment.shows_state and 0 < entries.size <= _MAX_PROBED_ENTRIES
    if is_plain and is_unknown and plan.options.steps >= _MIN_RUN_STEPS:
        steps = min(max(int(_PROBED_SHARE * plan.options.steps), _MIN_PROBED_STEPS), _MAX_PROBED_STEPS)
        # If the simulator fails here, it will fail in training too, and that error can say where.
        with contextlib.suppress(RunFailed):
            delay = hidden_delay(environment, entries, steps)

    if environment.dead_time > (delay.steps if delay else 0):
        delay = Delay(entry="the plant", steps=environment.dead_time + 1)
    history = min(lags_for(delay.steps), MAX_HISTORY) if delay else 0
    plan = dataclasses.replace(plan, network=dataclasses.replace(network, history=history))
    if not delay:
        return structure._replace(plan=plan)
    line = (
        f"{delay.entry} answers an action up to {delay.steps} steps later, and the observation does not show that "
        f"delay or lag. So the policy sees a history of {history} steps. For a policy without state, set history to 0."
    )
    return structure._replace(plan=plan, lines=(*structure.lines, line))
