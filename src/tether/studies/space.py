"""The search space of `tune`: the values that each setting may take, and the choice of the next trial."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from scipy import stats

from tether import settings
from tether.envs.seeds import derive_seed
from tether.errors import TetherError
from tether.studies import design
from tether.training.plan import Options, Plan

# A point of the space: for each setting, the index of its value in that setting's list.
Point = dict[str, int]

# Optuna may suggest a point that has been tried. It is asked this many times, and then random points are drawn.
_MAX_SUGGESTIONS = 20
_MAX_RANDOM_DRAWS = 2000


class Space:
    """The settings to search, each with a list of values that includes its default. Lists of numbers are sorted.

    Args:
        plan: The resolved plan of the `table`. Its values are the defaults of the search.
        table: The settings that the user gave.
        vary: The settings and values to search. If this is empty, the search covers the values that each setting
            declares, and leaves out the settings in the `table`.
    """

    def __init__(self, plan: Plan, table: design.Table, vary: dict[str, list[Any]]) -> None:
        fields = {}
        default_values = {}
        for record in (plan.algorithm, plan.network, plan.enforce):
            if record is not None:
                for name, field in settings.fields(type(record)).items():
                    fields[name] = field
                    default_values[name] = getattr(record, name)

        for key in vary.keys() - fields.keys():
            if _changes_the_task_or_algorithm(key):
                raise TetherError(
                    f"tune searches the settings of one algorithm on one task. To compare {key}, use sweep."
                )
        settings.refuse_unknown(vary, fields, f"{plan.algorithm.name}, in a search,")
        if not vary:
            free_fields = {name: field for name, field in fields.items() if name not in table}
            vary = {name: list(field.setting.tried) for name, field in free_fields.items() if field.setting.tried}

        self.values: dict[str, list[Any]] = {}
        self.defaults: Point = {}
        for name, given_values in vary.items():
            parsed_values = [fields[name].read(value) for value in given_values]
            values = list(dict.fromkeys([default_values[name], *parsed_values]))
            if all(isinstance(value, numbers.Real) for value in values):
                values.sort()
            self.values[name] = values
            self.defaults[name] = values.index(default_values[name])

    def changes(self, point: Point) -> design.Table:
        """The settings in which a point differs from the defaults, with their values."""
        return {name: self.values[name][index] for name, index in point.items() if index != self.defaults[name]}

    def non_default_values(self, name: str) -> list[Any]:
        return [value for index, value in enumerate(self.values[name]) if index != self.defaults[name]]

    def drop_conflicting_settings(self, table: design.Table) -> None:
        """Stop searching any setting that has a value that cannot be combined with the user's `table`."""
        for name in list(self.values):
            try:
                for value in self.non_default_values(name):
                    design.plan_of(table, {name: value})
            except TetherError:
                del self.values[name]
                del self.defaults[name]

    def next_point(self, tried: Sequence[Point], ranks: Sequence[tuple], trial_count: int, seed: int) -> Point | None:
        """Choose a point that has not been `tried`, or return None if none can be found.

        `ranks` has a sort key for each point that was tried. Lower is better, and only their order counts.
        """
        proposals = self._proposals(tried, ranks, trial_count, seed)
        return next((point for point in proposals if point not in tried), None)

    def _proposals(
        self, tried: Sequence[Point], ranks: Sequence[tuple], trial_count: int, seed: int
    ) -> Iterator[Point]:
        """In order of preference: the defaults, the screening points, Optuna's suggestions, and random points."""
        yield dict(self.defaults)

        screening_trials_done = max(len(tried) - 1, 0)
        yield from self._screening_points(trial_count // 2, seed)[screening_trials_done:]

        rng = np.random.default_rng(derive_seed(seed, len(tried)))
        for _ in range(_MAX_SUGGESTIONS):
            yield self._suggest(tried, ranks, seed=int(rng.integers(2**31)))
        for _ in range(_MAX_RANDOM_DRAWS):
            yield {name: int(rng.integers(len(values))) for name, values in self.values.items()}

    def _screening_points(self, max_count: int, seed: int) -> list[Point]:
        """Points that between them try each value once.

        The non-default values are dealt out among up to `max_count` points, so that each changes few settings. The
        defaults are good, and a trial that changes all of them is almost surely worse.
        """
        rng = np.random.default_rng(seed)
        names = list(self.values)
        single_changes = []
        for name_index in rng.permutation(len(names)):
            name = names[name_index]
            for index in rng.permutation(len(self.values[name])).tolist():
                if index != self.defaults[name]:
                    single_changes.append((name, index))
        count = min(max_count, len(single_changes))
        return [self.defaults | dict(single_changes[first::count]) for first in range(count)]

    def _suggest(self, tried: Sequence[Point], ranks: Sequence[tuple], seed: int) -> Point:
        """Ask Optuna's tree-structured Parzen estimator for a point, given the order of the trials so far."""
        distributions: Any = {
            name: optuna.distributions.IntDistribution(0, len(values) - 1) for name, values in self.values.items()
        }
        distinct_ranks = sorted(set(ranks))
        losses = stats.rankdata([distinct_ranks.index(rank) for rank in ranks]).tolist()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=0))
            for point, loss in zip(tried, losses, strict=True):
                search.add_trial(optuna.trial.create_trial(params=point, distributions=distributions, value=loss))
            return dict(search.ask(distributions).params)
        finally:
            optuna.logging.set_verbosity(verbosity)


def _changes_the_task_or_algorithm(key: str) -> bool:
    return key.startswith(("limits.", "env_args.")) or key in ("env", "algo", "enforce", *settings.fields(Options))
