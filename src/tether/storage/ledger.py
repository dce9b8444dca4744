"""A run's `ledger.json`: how many verdicts it has had, and enough of its Python objects to tell them from others."""

import dis
import functools
import hashlib
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.evaluation.schedule import risk_of
from tether.storage import folder
from tether.storage.files import is_count, is_number, is_text, parsed, reporting_damage, require_entries, write_json
from tether.storage.plant_record import PlantRecord
from tether.training.plan import Plan

NAME = "ledger.json"
VERSION = 2
_MOST_LOOKS = 10**6
ANOTHER = "For another, start a new run with start_from."


def changed(what: str, now: Any, before: str) -> TetherError:
    return TetherError(f"{what} is not as this run had it: it is {now}, and {before}. {ANOTHER}")


@dataclass
class Ledger:
    """`marks` tell the environment and each cost function from others. A mark that either side lacks tells nothing.

    `looks` counts the policies that the run has tested. They divide its `risk_share` of the risk of a false `met`.
    """

    looks: int
    marks: dict[str, str]
    risk_share: float = 1.0
    plant: PlantRecord | None = None

    @property
    def risk(self) -> float:
        """What the next policy to be tested may take."""
        return self.risk_share * risk_of(self.looks)

    @staticmethod
    def of(plan: Plan, environment: Environment, risk_share: float = 1.0) -> "Ledger":
        made = environment.made[0] if isinstance(environment.made, tuple) else environment.made
        inner = getattr(made, "unwrapped", made)
        marks = {"the environment": type(inner).__name__} if made is not None else {}
        if registered := getattr(getattr(inner, "spec", None), "id", None):
            marks["the environment's id"] = str(registered)
        for limit in plan.limits:
            if callable(limit.cost):
                # The same source compiles to other code under another Python.
                marks[f'the cost of limit "{limit.name}" ({sys.implementation.cache_tag})'] = _fingerprint(limit.cost)
        return Ledger(0, marks, risk_share)

    def continued(self, run: Path) -> "Ledger":
        """With the run's count of verdicts. Refuses a run that began with other objects."""
        stored = _read(run)
        for what, mark in self.marks.items():
            if (had := stored.marks.get(what, mark)) != mark:
                raise changed(what, mark, f"was {had}")
        return Ledger(stored.looks, stored.marks | self.marks, min(stored.risk_share, self.risk_share), stored.plant)

    def write(self, run: Path) -> None:
        plant = self.plant and self.plant.as_json()
        entries = {"looks": self.looks, "marks": self.marks, "risk_share": self.risk_share, "plant": plant}
        write_json(run / NAME, {"version": VERSION, **entries})


def plant_of(run: Path) -> PlantRecord | None:
    """None for a run of a release that kept no such record."""
    return _read(run).plant


def _read(run: Path) -> Ledger:
    path = run / NAME
    if not path.exists():
        # A run from before there were ledgers has had the verdict that its summary shows.
        return Ledger(int(bool(((folder.read_summary(run) or {}).get("evaluation") or {}).get("verdicts"))), {})
    with reporting_damage(
        f"{path} is damaged ({{why}}). Remove it to go on; verdicts before the last are then not counted."
    ):
        content = parsed(path.read_bytes(), VERSION, path)
        require_entries(
            content,
            looks=lambda looks: is_count(looks) and looks <= _MOST_LOOKS,
            marks=lambda marks: isinstance(marks, dict) and all(map(is_text, marks.values())),
            # Version 1 has none.
            risk_share=lambda share: share is None or (is_number(share) and 0 < share <= 1),
        )
        plant = PlantRecord.read(content["plant"]) if content.get("plant") else None
        return Ledger(content["looks"], content["marks"], content.get("risk_share") or 1.0, plant)


def _fingerprint(function: Any) -> str:
    """Of a function's code and the numbers bound to it. Any other callable is known by its class."""
    bound: list[Any] = []
    if isinstance(function, functools.partial):
        function, bound = function.func, [*function.args, *dict(sorted(function.keywords.items())).values()]
    if not isinstance(function, types.FunctionType):
        return f"a {type(function).__name__}"
    code = function.__code__
    changed = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    bound += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    bound += [cell.cell_contents for name, cell in cells if name not in changed]
    plain = [value for value in bound if isinstance(value, int | float | str)]
    return f"a function with the hash {hashlib.sha256(repr((_described(code), plain)).encode()).hexdigest()[:8]}"


def _described(value: Any) -> Any:
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(_described, value.co_consts))
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
