"""`tune(controller=...)`: searches the arguments of the user's own controller, under the limits that a policy has.

The search is that of `CMAES`, with the arguments in place of weights. Its checkpoint selection and its verdict are
those of any run, so the result is a fair baseline for a trained policy.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from tether.envs import working_folder
from tether.envs.environment import Environment
from tether.envs.randomised import checked_range, takes_whole_numbers
from tether.envs.seeds import Stream, derive_seed
from tether.errors import RunFailed, TetherError, counted, did_you_mean
from tether.evaluation.comparison import START_IS_KEPT
from tether.evaluation.episode_runner import EpisodeRunner
from tether.evaluation.episodes import Episodes
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.population import outcomes_of, search_cutoff
from tether.evaluation.schedule import START_EPISODES, Schedule, SelectionSteps, verdict_steps
from tether.evaluation.selection import PolicyChoice, select
from tether.limits.ranking import RecentSeeds
from tether.maths.cma import SearchDistribution, default_population
from tether.runs import controllers
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.runs.observer import Run
from tether.storage import config, folder, identity
from tether.storage.files import atomic_write, write_json, writing
from tether.storage.run_writer import without_secrets
from tether.storage.study_file import BEST_SETTINGS
from tether.studies.study import Study
from tether.training.plan import Plan

# The search runs in a unit cube, and starts with this standard deviation.
_STEP_SIZE = 0.2
# It has at most this many generations, and this many more for each argument.
_GENERATIONS = 20
_GENERATIONS_PER_ARGUMENT = 5
_MAX_MEMBER_EPISODES = 8
# A positive range whose ends differ by at least this factor is searched on a logarithmic scale.
_LOGARITHMIC_RATIO = 4
# Selection chooses among the distribution's means at this many evenly spaced generations.
_CANDIDATES = 6


class _Argument(NamedTuple):
    """One argument of the controller. It has a list of `choices`, or else a range from `low` to `high`."""

    choices: Sequence[Any] = ()
    low: float = 0.0
    high: float = 1.0
    is_whole: bool = False

    @staticmethod
    def of(name: str, values: Any, default: Any) -> "_Argument":
        if isinstance(values, tuple) and len(values) == 2 and not any(isinstance(end, bool | str) for end in values):
            low, high = checked_range(name, values)
            return _Argument(low=low, high=high, is_whole=takes_whole_numbers([low, high], default))
        if not isinstance(values, list | tuple | range) or not values:
            raise TetherError(f"{name} needs a range, such as (0.5, 5), or a list of values, not {values!r:.60}.")
        return _Argument(choices=values)

    @property
    def _is_logarithmic(self) -> bool:
        return self.low * self.high > 0 and abs(math.log(self.high / self.low)) >= math.log(_LOGARITHMIC_RATIO)

    def value_at(self, coordinate: float) -> Any:
        """A coordinate beyond 0 or 1 is reflected, so that the search still has a slope to follow there."""
        share = 1 - abs(coordinate % 2 - 1)
        if self.choices:
            return self.choices[min(int(share * len(self.choices)), len(self.choices) - 1)]
        if self._is_logarithmic:
            value = self.low * (self.high / self.low) ** share
        else:
            value = self.low + share * (self.high - self.low)
        return round(value) if self.is_whole else min(max(float(f"{value:.5g}"), float(self.low)), float(self.high))

    def coordinate_of(self, default: Any) -> float:
        """Where the search begins: at the argument's default if that is among its values, and otherwise midway."""
        if self.choices:
            return (self.choices.index(default) + 0.5) / len(self.choices) if default in self.choices else 0.5
        if not isinstance(default, int | float) or not self.low <= default <= self.high:
            return 0.5
        if self._is_logarithmic:
            return math.log(default / self.low) / math.log(self.high / self.low)
        return (default - self.low) / (self.high - self.low)


class _Family:
    """The controllers that the user's class or function gives for different arguments."""

    def __init__(self, given: Any, vary: Any) -> None:
        self._function = controllers.imported_object(given) if isinstance(given, str) else given
        if not (
            inspect.isclass(self._function)
            or inspect.isroutine(self._function)
            or isinstance(self._function, functools.partial)
        ):
            raise TetherError(f"controller must be a class or a function that takes the arguments, not {given!r:.60}.")
        if not isinstance(vary, Mapping) or not vary:
            raise TetherError('name the arguments of the controller to tune, as in vary={"kp": (0.5, 5)}.')
        self._signature = inspect.signature(self._function)
        parameters = self._signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for name in vary:
            if name not in parameters and not takes_any:
                hint = did_you_mean(str(name), parameters) or f" It has: {', '.join(parameters)}."
                raise TetherError(f"the controller has no argument {name!r:.60}.{hint}")
        defaults = {name: parameters[name].default if name in parameters else None for name in vary}
        self.arguments = {name: _Argument.of(name, values, defaults[name]) for name, values in vary.items()}
        self.start = np.array([argument.coordinate_of(defaults[name]) for name, argument in self.arguments.items()])
        self.has_defaults = all(default is not inspect.Parameter.empty for default in defaults.values())
        self.name = getattr(getattr(self._function, "func", self._function), "__name__", "the controller")

    def arguments_at(self, point: np.ndarray) -> dict[str, Any]:
        pairs = zip(self.arguments.items(), point.tolist(), strict=True)
        return {name: argument.value_at(coordinate) for (name, argument), coordinate in pairs}

    def with_arguments(self, arguments: Mapping[str, Any]) -> Callable[..., Any]:
        """A function of the observation, or else a function without parameters that makes the controller."""
        bound = functools.partial(self._function, **arguments)
        try:
            self._signature.bind(**arguments)
        except TypeError:
            return bound
        return lambda: bound()

    def controller(self, arguments: Mapping[str, Any]) -> ExternalController:
        return ExternalController(self.with_arguments(arguments), self.name)

    def made(self, arguments: Mapping[str, Any]) -> Any:
        """The controller as the user would make it."""
        function = self.with_arguments(arguments)
        return function if isinstance(function, functools.partial) else function()


class _Search:
    def __init__(self, plan: Plan, family: _Family, environment: Environment, runner: EpisodeRunner) -> None:
        self._plan = plan
        self._family = family
        self._environment = environment
        self._runner = runner
        self.trials = 0

    def run(self, max_trials: float) -> list[dict[str, Any]]:
        """Return the arguments at the distribution's mean after each generation."""
        plan = self._plan
        family = self._family
        distribution = SearchDistribution.around(family.start, _STEP_SIZE)
        recent = RecentSeeds.empty(len(plan.limits))
        size = int(min(default_population(len(family.start)) + 2, max(max_trials, 4)))
        generations = min(_GENERATIONS + _GENERATIONS_PER_ARGUMENT * len(family.start), max(max_trials // size, 1))

        self._runner.cutoff = search_cutoff(self._environment, plan.options.steps, episodes_end=True)
        first = self._play(family.arguments_at(family.start), range(1))
        self._runner.cutoff = search_cutoff(self._environment, plan.options.steps, episodes_end=not first.cut.any())
        self.episode_length = min(first.lengths.mean(), self._runner.cutoff.length)
        steps_per_seed = (size + 1) * self.episode_length * (self._environment.fixed_num_envs or 1)
        count = int(np.clip(plan.options.steps / steps_per_seed / generations - 1, 1, _MAX_MEMBER_EPISODES))

        means: list[dict[str, Any]] = []
        while len(means) < generations:
            new_seeds = range(1 + len(means) * count, 1 + (len(means) + 1) * count)
            seed_ranges = [new_seeds, *(range(seed, seed + 1) for seed in recent.hardest_seeds(plan.limits))]
            seeds = [seed for seeds in seed_ranges for seed in seeds]
            if self._runner.steps + len(seeds) * steps_per_seed > plan.options.steps:
                break
            draw = distribution.sampler(derive_seed(plan.options.seed, Stream.NOISE, len(means)))
            points = np.array([draw() for _ in range(size)])
            members = [family.arguments_at(point) for point in (*points, distribution.mean)]
            played = Episodes.concatenate(self._play(member, seeds) for member in members for seeds in seed_ranges)
            by_seed = played.take(np.arange(played.num_episodes).reshape(len(members), -1).T.ravel())
            outcomes = outcomes_of(by_seed, plan.limits, np.zeros(by_seed.num_episodes), len(members))
            recent, places, _ = recent.ranked(plan.limits, outcomes, seeds, new_count=count)
            distribution = distribution.updated(points, places)
            means.append(family.arguments_at(distribution.mean))
            self.trials += size
        if not means:
            raise TetherError(f"one generation of the search takes {int(steps_per_seed):,} steps. Set steps to more.")
        return means

    def select(self, means: list[dict[str, Any]]) -> dict[str, Any]:
        """Choose among some of the means and the controller's own defaults, which are given as no arguments."""
        plan = self._plan
        rows = np.unique(np.linspace(len(means) - 1, len(means) / _CANDIDATES, _CANDIDATES).astype(int))[::-1]
        all_arguments = [means[row] for row in rows]
        if self._family.has_defaults:
            all_arguments.insert(1, {})
        choices = [
            PolicyChoice(self._checked(arguments), index, False) for index, arguments in enumerate(all_arguments)
        ]

        def play(choice: PolicyChoice, count: int, first_episode: int, until: int) -> Episodes:
            return self._runner.play(
                choice.controller,
                count,
                sample=False,
                seed=plan.options.seed,
                stream=Stream.SELECTION,
                first_episode=first_episode,
                until=self.steps + until,
                allow_long_trial=False,
            )

        self.steps = self._runner.steps
        steps = SelectionSteps.of(plan.limits, self.steps).with_start(
            int(START_EPISODES * self.episode_length), self.steps
        )
        schedule = Schedule.of(plan.limits, plan.options.eval_episodes, verdict_steps(self.steps))
        start = choices[1] if self._family.has_defaults else None
        best, _ = select(play, choices, plan.limits, steps, schedule.expected_episodes(self.episode_length), start)
        return all_arguments[best.steps]

    def _checked(self, arguments: Mapping[str, Any]) -> ExternalController:
        controller = self._family.controller(arguments)
        controller.check(self._environment, sample=False)
        return controller

    def _play(self, arguments: dict[str, Any], seeds: range) -> Episodes:
        try:
            return self._runner.play(
                self._checked(arguments),
                len(seeds),
                sample=False,
                seed=self._plan.options.seed,
                stream=Stream.TRAINING,
                first_episode=seeds.start,
                allow_long_trial=False,
            )
        except RunFailed as error:
            raise RunFailed(f"with {_describe(arguments)}: {error}") from error


def tune_controller(plan: Plan, controller: Any, vary: Any, trials: int | None, out: Any) -> Study:
    """Tune the controller on the plan's environment, under its limits and within its steps."""
    if plan.started or plan.network.guard or plan.default_algorithm_settings != {}:
        raise TetherError("tuning a controller trains no policy. Leave out the algorithm, guard, start_from and logs.")
    if plan.options.eval_episodes == 0:
        raise TetherError("tuning a controller ends with its evaluation, so eval_episodes cannot be 0.")
    family = _Family(controller, vary)
    path = None if out is None else Path(out).expanduser()
    if path:
        folder.require_free(path)
    absolute_path = path.absolute() if path else None

    with working_folder.restoring(), contextlib.closing(plan.environment()) as environment:
        environment.check_costs()
        with contextlib.closing(environment.open(environment.fixed_num_envs or 1)) as batch:
            runner = EpisodeRunner(batch, None)
            search = _Search(plan, family, environment, runner)
            arguments = search.select(search.run(trials or math.inf))
        evaluation = _evaluate(plan, family, arguments)
        stored_evaluation = without_secrets(evaluation, environment)

    if arguments:
        findings = [f"The best arguments for {family.name} are {_describe(arguments)}."]
    else:
        findings = [f"{START_IS_KEPT} the defaults of {family.name}, so those are kept."]
    findings += [*str(evaluation).splitlines(), f"The search tried {counted(search.trials, 'set')} of arguments."]
    if absolute_path:
        _write(absolute_path, arguments, stored_evaluation)
    best = Run(
        policy=family.made(arguments),
        steps=search.steps,
        evaluation=evaluation,
        evaluation_steps=runner.steps - search.steps + evaluation.steps,
        stopped="finished",
        folder=path,
        metrics=[],
    )
    return Study(runs=[best], best=best, failures={}, findings=findings, folder=path, arguments=arguments)


def _evaluate(plan: Plan, family: _Family, arguments: dict[str, Any]) -> Evaluation:
    """Each set of arguments has its own episodes, so that tuning again and again cannot fit the verdict's."""
    options = EvaluationOptions(
        episodes=plan.options.eval_episodes,
        seed=derive_seed(int(identity.hashed(_describe(arguments).encode()), 16)),
        envs=1 if plan.options.envs == 1 else None,
        replace_failed=plan.options.replace_failed,
        simulator=plan.options.simulator,
        max_episode_steps=plan.options.max_episode_steps,
        track=plan.network.track,
    )
    baseline = None
    if arguments and family.has_defaults:
        baseline = family.controller({})
        baseline.title = f"{family.name} with its defaults"
    return evaluate_with_options(family.controller(arguments), plan.env, plan.limits, plan.env_args, options, baseline)


def _write(path: Path, arguments: Mapping[str, Any], evaluation: Evaluation) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with atomic_write(path / BEST_SETTINGS) as scratch:
        stored = {name: config.storable_argument(value) for name, value in arguments.items()}
        scratch.write_bytes(tomli_w.dumps(stored).encode())
    write_json(path / "evaluation.json", evaluation.as_json())


def _describe(arguments: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
