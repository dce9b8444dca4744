"""What a study runs: a table of settings, and the changes to it. All are checked before any run starts."""

import contextlib
import copy
import functools
import itertools
import math
import numbers
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence

from tether import settings
from tether.envs import working_folder
from tether.errors import TetherError
from tether.limits import notation
from tether.runs import controllers, starts
from tether.runs.arguments import check_words
from tether.storage import config
from tether.storage.argument_labels import labelled
from tether.storage.logs import sources
from tether.training.plan import Plan
from tether.training.setup import set_up, shapes_of

MOST_RUNS, _TRACED_STEPS = 10_000, 20
Table = dict[str, Any]
_WHOLE = {"limits": "limits.fuel", "env_args": "env_args.mass"}


def table_of(plan: Plan) -> Table:
    """With its Python objects as they are, and without the settings that are at their defaults."""
    table: Table = {"env": plan.env, "start_from": plan.start_from, "logs": plan.logs}
    table = {name: value for name, value in table.items() if value is not None}
    table |= dict(plan.open_algorithm) if plan.open_algorithm is not None else {"algo": plan.algorithm.name}
    table |= {"network": plan.network.name} | ({"enforce": plan.enforce.name} if plan.enforce else {})
    records = plan.options, plan.network, plan.enforce, plan.algorithm if plan.open_algorithm is None else None
    for record in filter(None, records):
        declared = settings.fields(type(record))
        table |= {name: x for name, x in settings.values(record).items() if x != declared[name].default}
    limits = {x.name: {k: getattr(x, k) for k in notation.KEYS if getattr(x, k) is not None} for x in plan.limits}
    return table | {"limits": limits, "env_args": dict(plan.env_args)}


def spelled(key: str) -> str:
    """A limit's or an argument's own name stays as it is."""
    family, dot, name = key.strip().partition(".")
    family = family.lower().lstrip("-").replace("-", "_")
    return {"limit": "limits", "env_arg": "env_args", "algorithm": "algo"}.get(family, family) + dot + name


def listed(vary: Any) -> dict[str, list[Any]]:
    if not isinstance(vary or {}, Mapping) or not all(isinstance(key, str) for key in vary or ()):
        raise TetherError('vary takes names and their values, as in vary={"limits.fuel": [60, 80, 100]}.')
    found: dict[str, list[Any]] = {}
    for given, values in (vary or {}).items():
        if (key := spelled(given)) in found:
            raise TetherError(f"{key} is varied twice. Give all its values in one list.")
        if key in _WHOLE or key == "seed":
            cure = "Give seeds instead." if key == "seed" else f"Name one, as in {_WHOLE[key]}."
            raise TetherError(f"{key} cannot be varied. {cure}")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TetherError(f"the values of {key} must be a list, not {values!r:.60}.")
        values = list(itertools.islice(values, MOST_RUNS + 1))
        found[key] = [
            value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value for value in values
        ]
        if not values:
            raise TetherError(f"{key} is given no values.")
    return found


def grid(vary: Mapping[str, list[Any]], times: int = 1) -> list[Table]:
    if (count := times * math.prod(map(len, vary.values()))) > MOST_RUNS:
        raise TetherError(f"that is {count:,} or more in all, and the most is {MOST_RUNS:,}. Vary fewer values.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def changed(table: Table, changes: Table) -> Table:
    table = {**table, "limits": config.limit_entries(table), "env_args": dict(config.subtable(table, "env_args"))}
    for key, value in changes.items():
        family, _, name = key.partition(".")
        if family == "limits":
            table[family][name] = _limit(name, table[family].get(name, {}), value)
        elif family == "env_args":
            table[family][name] = value
        else:
            table[key] = value
    return anchored(table)


def anchored(table: Table) -> Table:
    """With paths to the controller and the logs that lead to the same place after a simulator has changed folder."""
    anchors = {"start_from": controllers.anchored, "logs": sources.anchored}
    return table | {name: anchor(table[name]) for name, anchor in anchors.items() if name in table}


def _limit(name: str, entry: Table, value: Any) -> Table:
    """A plain number takes the place of the limit's bound, or if it has none of its chance."""
    given = notation.entry_of(name, value)
    if given.keys() != {"at_most"} or isinstance(value, Mapping) or "<=" in str(value):
        return {key: x for key, x in entry.items() if key == "cost"} | given
    return entry | {next((x for x in ("at_least", "at_most", "chance") if x in entry), "at_most"): given["at_most"]}


def label(changes: Table) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in changes.items())


def shown(value: Any) -> str:
    if isinstance(value, functools.partial):
        # Its arguments may be an environment's.
        return shown(value.func)
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else str(getattr(value, "__name__", value))


def names(key: str, values: list[Any]) -> list[str]:
    """Those that read alike, as lambdas do, are numbered. An environment's text arguments have only their numbers."""
    if key.startswith("env_args."):
        values = labelled(values)
    texts = [f"{shown(value):.60}" for value in values]
    return [f"{text} ({place})" if texts.count(text) > 1 else text for place, text in enumerate(texts, 1)]


def slug(changes: Table) -> str:
    words = (f"{key.rpartition('.')[2]}={shown(value)}" for key, value in changes.items())
    return re.sub(r"[^\w.=-]+", "_", "-".join(words), flags=re.ASCII)[:60]


def checked(table: Table, variants: Sequence[Table], named: Sequence[Table] = (), here: bool = True) -> list[Plan]:
    """Each variant's plan, resolved. Errors show a variant as it is `named`.

    Only if the runs are to be made `here` must they suit this machine's memory and devices.
    """
    asked = []
    for changes, name in zip(variants, named or variants, strict=True):
        with blaming(name):
            asked.append((name, config.to_plan(changed(table, changes))))
    plans: list[Plan] = []
    with warnings.catch_warnings(action="ignore"):
        for _, alike in itertools.groupby(asked, lambda pair: _making(pair[1])):
            with working_folder.kept():
                plans += _resolved(list(alike), here)
    seen: dict[str, Table] = {}
    for (name, _), plan in zip(asked, plans, strict=True):
        first = seen.setdefault(repr(table_of(plan)), name)
        if first is not name:
            raise TetherError(f"{label(first)} and {label(name)} are the same run. Give each value once.")
    return plans


def _making(plan: Plan) -> str:
    costs = [(limit.name, limit.cost) for limit in plan.limits]
    return repr((plan.env, plan.env_args, costs, plan.options.simulator, plan.options.max_episode_steps))


def _resolved(alike: list[tuple[Table, Plan]], here: bool) -> Iterator[Plan]:
    """Of variants whose environments are made alike, so that one serves them all."""
    with contextlib.ExitStack() as stack:
        with blaming(alike[0][0]):
            check_words((first := alike[0][1]).env, first.env_args)
            environment = stack.enter_context(contextlib.closing(first.environment()))
            environment.check_costs()
            _require_faithful_copy(first.env)
        for changes, plan in alike:
            with blaming(changes):
                if plan.options.eval_episodes == 0:
                    raise TetherError("a study compares its runs' evaluations, so eval_episodes cannot be 0.")
                resolved = starts.with_starting_network(plan).resolved(environment)
                if here:
                    set_up(resolved, environment)
                else:
                    shapes_of(resolved, environment)
            yield resolved


def _require_faithful_copy(env: Any) -> None:
    """Gymnasium's MuJoCo and Box2D environments are sent as their arguments, which loses what was changed since."""

    def trace(env: Any) -> list[Any]:
        env.reset(seed=0)
        env.action_space.seed(0)
        steps = (env.step(env.action_space.sample()) for _ in range(_TRACED_STEPS))
        return [copy.deepcopy(x[:2]) for x in itertools.takewhile(lambda x: not (x[2] or x[3]), steps)]

    if isinstance(getattr(env, "unwrapped", None), EzPickle):
        with contextlib.closing(cloudpickle.loads(cloudpickle.dumps(env))) as sent:
            if not data_equivalence(trace(env), trace(sent)):
                raise TetherError(
                    "this environment was changed after it was made, and a run in another process would get it "
                    "unchanged. Give a function that makes it and changes it."
                )


@contextlib.contextmanager
def blaming(changes: Table) -> Iterator[None]:
    try:
        yield
    except TetherError as error:
        raise type(error)(f"with {label(changes):.200}: " * bool(changes) + str(error)) from error
