"""The values that a search may try, and Optuna's choice of the next."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from scipy import stats

from tether import settings
from tether.envs.seeds import derive
from tether.errors import TetherError
from tether.storage import config
from tether.studies import design
from tether.training.plan import Options, Plan

# A trial as the place of each setting's value in its list.
Places = dict[str, int]
_ATTEMPTS = 20


class Space:
    """Each setting's values are in order where they are numbers, and have its default among them."""

    def __init__(self, plan: Plan, table: design.Table, narrowed: dict[str, list[Any]]) -> None:
        """`plan` is the resolved one of the `table`. What that gives is not searched, unless it is `narrowed` too."""
        records = [record for record in (plan.algorithm, plan.network, plan.enforce) if record]
        fields = {name: (field, getattr(x, name)) for x in records for name, field in settings.fields(type(x)).items()}
        for key in narrowed.keys() - fields.keys():
            if key.startswith(("limits.", "env_args.")) or key in ("env", "algo", "enforce", *settings.fields(Options)):
                raise TetherError(f"tune searches the settings of one rule on one task. To compare {key}, use sweep.")
        settings.refuse_unknown(narrowed, fields, f"{plan.algorithm.name}, in a search,")
        own = {name: list(field.setting.tried) for name, (field, _) in fields.items() if name not in table}
        self.values: dict[str, list[Any]] = {}
        self.defaults: Places = {}
        for name, given in (narrowed or {name: values for name, values in own.items() if values}).items():
            field, usual = fields[name]
            values = list(dict.fromkeys([usual, *map(field.read, given)]))
            self.values[name] = sorted(values) if all(isinstance(x, numbers.Real) for x in values) else values
            self.defaults[name] = self.values[name].index(usual)

    def changes(self, places: Places) -> design.Table:
        return {name: self.values[name][place] for name, place in places.items() if place != self.defaults[name]}

    def others(self, name: str) -> list[Any]:
        """Its values but the default."""
        return [value for place, value in enumerate(self.values[name]) if place != self.defaults[name]]

    def drop_impossible(self, table: design.Table) -> None:
        """Of the values that the rule declares, some may not suit what the user has fixed."""
        for name in list(self.values):
            try:
                for value in self.others(name):
                    config.to_plan(design.changed(table, {name: value}))
            except TetherError:
                del self.values[name], self.defaults[name]

    def next(self, tried: Sequence[Places], standings: Sequence[tuple], trials: int, seed: int) -> Places | None:
        """One that has not been `tried`, if any is found. Lower `standings` are better, and only their order counts."""
        rng = np.random.default_rng(derive(seed, len(tried)))
        suggested = (self._suggested(tried, standings, int(rng.integers(2**31))) for _ in range(_ATTEMPTS))
        drawn = ({k: int(rng.integers(len(x))) for k, x in self.values.items()} for _ in range(100 * _ATTEMPTS))
        ways = [dict(self.defaults)], self._screening(trials // 2, seed)[max(len(tried) - 1, 0) :], suggested, drawn
        return next((places for places in itertools.chain(*ways) if places not in tried), None)

    def _screening(self, most: int, seed: int) -> list[Places]:
        """Each value once. The defaults are good, and a trial that changes them all is almost surely worse, so the
        values are dealt out over as many trials as there may be.
        """
        rng, names = np.random.default_rng(seed), list(self.values)
        pairs = [
            (names[index], place)
            for index in rng.permutation(len(names))
            for place in rng.permutation(len(self.values[names[index]])).tolist()
            if place != self.defaults[names[index]]
        ]
        count = min(most, len(pairs))
        return [self.defaults | dict(pairs[first::count]) for first in range(count)]

    def _suggested(self, tried: Sequence[Places], standings: Sequence[tuple], seed: int) -> Places:
        kinds: Any = {name: optuna.distributions.IntDistribution(0, len(x) - 1) for name, x in self.values.items()}
        order = sorted(set(standings))
        ranks = stats.rankdata([order.index(standing) for standing in standings])
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=0))
            for places, rank in zip(tried, ranks.tolist(), strict=True):
                search.add_trial(optuna.trial.create_trial(params=places, distributions=kinds, value=rank))
            return dict(search.ask(kinds).params)
        finally:
            optuna.logging.set_verbosity(verbosity)
