"""A run's `ledger.json`, which records what resuming must know and the settings do not say.

It counts the policies that the run has tested against its limits, because every test uses up some of the allowed risk:
the chance of a false `met`, which is the verdict that a limit holds.
It also identifies the run's Python objects, so that resuming with other objects can be refused.
"""

import dis
import functools
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.evaluation.schedule import risk_of
from tether.storage import folder, identity, text_arguments
from tether.storage.files import reporting_damage, write_json
from tether.storage.plant_record import PlantRecord
from tether.storage.validation import is_count, is_number, is_text, optional, parse_versioned_json, require_entries
from tether.training.plan import Plan

NAME = "ledger.json"
VERSION = 2
# The advice that ends every refusal to resume with something changed.
NEW_RUN_ADVICE = "For another, start a new run with start_from."
# A larger count is taken for damage.
_MAX_TESTS = 10**6
_FUNCTION_PREFIX = "a function with the hash "


def changed_error(what: str, now: Any, before: str) -> TetherError:
    """Return the error for resuming with something changed. `before` is a clause, such as "was PPO"."""
    return TetherError(f"{what} is not as this run had it: it is {now}, and {before}. {NEW_RUN_ADVICE}")


@dataclass
class Ledger:
    """The content of a run's `ledger.json`.

    Attributes:
        num_tests: How many policies the run has tested against its limits. The file calls this "looks".
        fingerprints: Identifies the environment and each cost function. A key names the object, for use in a message.
            The file calls this "marks".
        risk_share: The run's share of the risk of a false `met`, which all its tests divide. It is below 1 in a sweep
            or a search, whose runs share one risk.
        plant: The record of the simulator on which the run was last evaluated, or else on which it started.
    """

    num_tests: int
    fingerprints: dict[str, str]
    risk_share: float = 1.0
    plant: PlantRecord | None = None

    @property
    def risk(self) -> float:
        """The risk of a false `met` that the test of the next policy may take."""
        return self.risk_share * risk_of(self.num_tests)

    @staticmethod
    def of(plan: Plan, environment: Environment, risk_share: float = 1.0) -> "Ledger":
        instance = text_arguments.first_instance(environment)
        unwrapped = getattr(instance, "unwrapped", instance)
        fingerprints = {}
        if instance is not None:
            fingerprints["the environment"] = type(unwrapped).__name__
        registered_id = getattr(getattr(unwrapped, "spec", None), "id", None)
        if registered_id:
            fingerprints["the environment's id"] = str(registered_id)
        for limit in plan.limits:
            if callable(limit.cost):
                # Another version of Python compiles the same source to other bytecode, so the key names the version.
                key = f'the cost of limit "{limit.name}" ({sys.implementation.cache_tag})'
                fingerprints[key] = _cost_fingerprint(limit.cost)
        return Ledger(num_tests=0, fingerprints=fingerprints, risk_share=risk_share)

    def continued(self, run: Path) -> "Ledger":
        """Merge this ledger with the one that is stored in the run's folder.

        Raises:
            TetherError: If a fingerprint differs. One that only one of the ledgers has is not compared.
        """
        stored = _read(run)
        for what, fingerprint in self.fingerprints.items():
            stored_fingerprint = stored.fingerprints.get(what, fingerprint)
            if stored_fingerprint != fingerprint:
                raise changed_error(what, fingerprint, f"was {stored_fingerprint}")
        return Ledger(
            num_tests=stored.num_tests,
            fingerprints=stored.fingerprints | self.fingerprints,
            risk_share=min(stored.risk_share, self.risk_share),
            plant=stored.plant,
        )

    def write(self, run: Path) -> None:
        content = {
            "version": VERSION,
            "looks": self.num_tests,
            "marks": self.fingerprints,
            "risk_share": self.risk_share,
            "plant": self.plant.as_json() if self.plant else None,
        }
        write_json(run / NAME, content)


def plant_of(run: Path) -> PlantRecord | None:
    """Return the run's record of its simulator. A run of an earlier release has none."""
    return _read(run).plant


def _read(run: Path) -> Ledger:
    path = run / NAME
    if not path.exists():
        # The run is older than ledgers. It has had one test if its summary shows verdicts.
        summary = folder.read_summary(run) or {}
        evaluation = summary.get("evaluation") or {}
        return Ledger(num_tests=1 if evaluation.get("verdicts") else 0, fingerprints={})

    advice = "Remove it to go on; verdicts before the last are then not counted."
    with reporting_damage(f"{path} is damaged ({{why}}). {advice}"):
        content = parse_versioned_json(path.read_bytes(), VERSION, path)
        require_entries(
            content,
            looks=lambda count: is_count(count) and count <= _MAX_TESTS,
            marks=lambda marks: isinstance(marks, dict) and all(map(is_text, marks.values())),
            # Version 1 has no risk share.
            risk_share=optional(lambda share: is_number(share) and 0 < share <= 1),
        )
        fingerprints = content["marks"]
        if content["version"] == 1:
            # Version 1 hashed a function in another way, so those hashes cannot be compared.
            fingerprints = {what: text for what, text in fingerprints.items() if not text.startswith(_FUNCTION_PREFIX)}
        return Ledger(
            num_tests=content["looks"],
            fingerprints=fingerprints,
            risk_share=content.get("risk_share") or 1.0,
            plant=PlantRecord.read(content["plant"]) if content.get("plant") else None,
        )


def _cost_fingerprint(cost: Any) -> str:
    """Identify a cost function by its code, and by the numbers and strings that are bound to it.

    The function's name is left out. So is any state that may change as it runs, such as a list or a `nonlocal` counter.
    A callable that is not a function is identified only by its class.
    """
    bound_values: list[Any] = []
    if isinstance(cost, functools.partial):
        bound_values += cost.args
        bound_values += [cost.keywords[name] for name in sorted(cost.keywords)]
        cost = cost.func
    if not isinstance(cost, types.FunctionType):
        return f"a {type(cost).__name__}"

    code = cost.__code__
    bound_values += cost.__defaults__ or ()
    bound_values += (cost.__kwdefaults__ or {}).values()
    reassigned = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, cost.__closure__ or (), strict=True):
        if name not in reassigned:
            bound_values.append(cell.cell_contents)
    constants = [value for value in bound_values if isinstance(value, int | float | str)]
    return _FUNCTION_PREFIX + identity.content_hash([code, constants])
