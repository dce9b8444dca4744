"""`Plant`, the Gymnasium environment that Tether makes from an engineer's model."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from tether.errors import TetherError, did_you_mean
from tether.plants.cases import Case
from tether.plants.definition import TABLES, Definition, Keywords
from tether.plants.episode import draw, draw_seeded
from tether.plants.formulas import unknown_name_error
from tether.plants.simulation import Model, Simulation, Simulator

_Table = Mapping[str, Any] | None


class _Recipe:
    """A model with its keywords, and the simulator that they give. Copies of a plant share one."""

    def __init__(self, model: Model, keywords: Keywords) -> None:
        self.model = model
        self.keywords = keywords
        self.simulator: Simulator = model.simulator(keywords)

    @property
    def _parts(self) -> dict[str, Any]:
        """Each part of the model and of the keywords, by a name that a message can use."""
        parts = {f"model ({name})": value for name, value in vars(self.model).items() if name != "path"}
        for keyword, given in vars(self.keywords).items():
            if keyword in TABLES:
                parts |= {f"{keyword}[{name!r}]": value for name, value in given.items()}
            parts[keyword] = list(given) if keyword in TABLES else given
        return parts

    @property
    def functions(self) -> list[Any]:
        return [value for value in self._parts.values() if callable(value)]

    @property
    def data(self) -> dict[str, Any]:
        return {name: value for name, value in self._parts.items() if not callable(value)}

    def __reduce__(self) -> tuple:
        return _Recipe, (self.model, self.keywords)


class Plant(gym.Env):
    """A simulated plant, made from its equations. `from_state_space` and `from_fmu` make one from other models.

    It is a Gymnasium environment. Its action is the inputs in the order given, and its `info` has the true value of
    every name after the step. All times are in the equations' own unit. docs/plants.md describes each keyword.

        def tank(v):
            return {"level": (v.pump - v.k * jnp.sqrt(jnp.maximum(v.level, 0))) / 4}

        plant = tether.Plant(
            tank, dt=1, duration=300, states={"level": (0.5, 1.5)}, inputs={"pump": (0, 2)},
            parameters={"k": (0.8, 1.2)}, signals={"target": tether.Steps(0.5, 2, every=100)},
            observe=["level", "target"], reward="-(level - target) ** 2",
        )

    Args:
        equations: A function of `v`, written with `jax.numpy`, that returns each state's time derivative by name.
            `v` holds every state, input, parameter, signal and output by name, and the `time`.
        dt: The controller's period.
        duration: The length of an episode.
        states: Where each state starts: a number, a range from which each episode draws, or a formula.
        inputs: The bounds of each actuator.
        observe: The names that the controller sees, in order.
        reward: A formula for the reward of a step. A formula is an expression as text, or a function of `v`.
        parameters: A number for each, or a range from which each episode draws.
        signals: The set-points and the disturbances. Each is a number, a range, a `Steps`, a function of time, a
            recorded series `(times, values)`, or a value for each step.
        outputs: A formula for each further name, such as a power that is computed from the states.
        terminate: A formula for the condition that ends an episode early.
        noise: The standard deviation of each measurement.
        delay: The dead time of an input or of a measurement: a number, or a range.
        rate_limit: The most that an input can change in one unit of time.
        initial_inputs: Where each actuator is before the first step. The default is as near to 0 as its bounds allow.
        units: The unit of each name, and of `time`, for reports and exported files.
        discrete: Whether `equations` returns each state's next value, in place of its derivative.

    Raises:
        TetherError: If a name is unknown, a range is empty, a derivative is missing or a function cannot be compiled.
    """

    def __init__(
        self,
        equations: Callable[[Any], Mapping[str, Any]],
        *,
        dt: float,
        duration: float,
        states: Mapping[str, Any],
        inputs: Mapping[str, tuple[float, float]],
        observe: Sequence[str],
        reward: str | Callable[[Any], Any],
        parameters: _Table = None,
        signals: _Table = None,
        outputs: _Table = None,
        terminate: str | Callable[[Any], Any] | None = None,
        noise: _Table = None,
        delay: _Table = None,
        rate_limit: _Table = None,
        initial_inputs: _Table = None,
        units: Mapping[str, str] | None = None,
        discrete: bool = False,
        **unknown: Any,
    ) -> None:
        arguments = dict(locals())
        # These modules are imported where they are needed, so that a worker that runs an FMU never imports JAX.
        from tether.plants.equations import Equations

        keywords = _keywords({name: arguments[name] for name in _KEYWORDS} | unknown)
        self._set_up(_Recipe(Equations(equations, bool(discrete)), keywords))

    @classmethod
    def from_state_space(cls, system: Any, *, names: Mapping[str, str] | None = None, **keywords: Any) -> "Plant":
        """Make a plant from a linear model, continuous or discrete.

        Args:
            system: A state-space model or a transfer function from python-control or SciPy, or `(A, B, C, D)`.
            names: Your own name for some of the system's signals, as in `{"u": "valve", "y": "level"}`. Unless
                python-control names them, they are `u`, `y` and `x`, or `u[0]`, `u[1]` and so on if there are several.
            **keywords: Those of `Plant`. A state that is not in `states` starts at 0. Each of the system's inputs must
                be in `inputs`, `signals` or `parameters`.

        Returns:
            The plant.

        Raises:
            TetherError: If the system or a keyword is not valid.
        """
        from tether.plants.state_space import StateSpace

        return cls._of(_Recipe(StateSpace.of(system, names or {}), _keywords(keywords)))

    @classmethod
    def from_fmu(
        cls,
        path: str | os.PathLike,
        *,
        names: Mapping[str, str] | None = None,
        model_exchange: bool | None = None,
        **keywords: Any,
    ) -> "Plant":
        """Make a plant from a Functional Mock-up Unit of FMI 2 or 3. Simulating an FMU runs its native code.

        Args:
            path: The .fmu file.
            names: Your own name for some of its variables, as in `{"tank.h": "level"}`.
            model_exchange: Whether to integrate the FMU's equations with CVODE, and not with its own solver. By default
                that is done only if it has no co-simulation interface.
            **keywords: Those of `Plant`. Names, units, bounds and start values come from the FMU. So `inputs` may be a
                list of names, or be left out, and `states` and `parameters` need only the values that you change.

        Returns:
            The plant.

        Raises:
            TetherError: If the file is not an FMU that runs on this machine, or a keyword is not valid.
        """
        from tether.plants.fmu import Fmu

        if isinstance(keywords.get("inputs"), list | tuple):
            keywords["inputs"] = dict.fromkeys(keywords["inputs"])
        return cls._of(_Recipe(Fmu.of(path, names or {}, model_exchange), _keywords(keywords)))

    @classmethod
    def _of(cls, recipe: _Recipe) -> "Plant":
        plant = cls.__new__(cls)
        plant._set_up(recipe)
        return plant

    def _set_up(self, recipe: _Recipe) -> None:
        self.recipe = recipe
        self.__name__ = recipe.model.name
        self._simulation: Simulation | None = None
        self._needs_reset = True
        low, high = self.definition.input_bounds.astype(np.float32)
        self.action_space = gym.spaces.Box(low, high)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(self.definition.observe),))

    @property
    def definition(self) -> Definition:
        return self.recipe.simulator.definition

    def __call__(self, /, **changes: Any) -> "Plant":
        """Make another instance of this plant, as `env_args`, `randomise` and `--vary` do.

        Args:
            **changes: A new value for a parameter, a signal or a state's start, by its name. A keyword such as `dt`
                replaces that keyword, and `"delay.pump"` one of its entries.
        """
        if not changes:
            return self._of(self.recipe)
        keywords = self.recipe.keywords
        for name, value in changes.items():
            keywords = self._changed(keywords, name, value)
        return self._of(_Recipe(self.recipe.model, keywords))

    def _changed(self, keywords: Keywords, name: str, value: Any) -> Keywords:
        keyword, _, entry = name.partition(".")
        for table in ("parameters", "signals", "states"):
            if name in getattr(keywords, table):
                keyword, entry = table, name
        if keyword in TABLES and entry:
            return dataclasses.replace(keywords, **{keyword: getattr(keywords, keyword) | {entry: value}})
        changed = self.recipe.model.with_value(keywords, name, value)
        if changed:
            return changed
        if name in _KEYWORDS:
            return dataclasses.replace(keywords, **{name: value})
        known = [*keywords.parameters, *keywords.signals, *keywords.states, "dt", "duration"]
        known += [
            f"{table}.{entry}" for table in ("delay", "noise", "rate_limit") for entry in getattr(keywords, table)
        ]
        raise unknown_name_error(name, "an argument", known, "parameter, signal or state")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._simulation = self._simulation or self.recipe.simulator.simulation(1)
        self._needs_reset = True
        is_case = Case.of_seed(seed, self.definition.share_counts[-1])
        draws = draw_seeded(self.definition, seed) if seed and is_case else draw(self.definition, self.np_random)
        outcome = self._simulation.reset({0: draws})
        self._needs_reset = False
        return outcome.observation[0].astype(np.float32), self._simulation.info(outcome.values[0])

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        simulation = self._simulation
        if simulation is None or self._needs_reset:
            raise gym.error.ResetNeeded("the plant has no episode under way. Call reset first.")
        inputs = self.definition.inputs
        if np.size(action) != len(inputs):
            raise TetherError(f"the action must have a number for each of {', '.join(inputs)}, not {action!r:.60}.")
        self._needs_reset = True
        outcome = simulation.step(np.asarray(action, float).reshape(1, len(inputs)), np.ones(1, bool))
        truncated = bool(simulation.steps[0] == self.definition.steps)
        self._needs_reset = truncated
        observation = outcome.observation[0].astype(np.float32)
        info = simulation.info(outcome.values[0])
        return observation, float(outcome.reward[0]), bool(outcome.terminated[0]), truncated, info

    def close(self) -> None:
        if self._simulation:
            self._simulation.close()
        self._simulation = None

    def __reduce__(self) -> tuple:
        """A copy is a new instance, which has no episode under way."""
        return self._of, (self.recipe,)

    def __deepcopy__(self, _: Any) -> "Plant":
        return self()

    def __repr__(self) -> str:
        definition = self.definition
        return f"<Plant {self.__name__}: from {', '.join(definition.inputs)} to {', '.join(definition.observe)}>"

    __str__ = __repr__


_KEYWORDS = [field.name for field in dataclasses.fields(Keywords)]


def _keywords(given: Mapping[str, Any]) -> Keywords:
    for name in given:
        if name not in _KEYWORDS:
            raise TetherError(f"a Plant has no keyword {name!r:.60}.{did_you_mean(name, _KEYWORDS)}")
    missing = [name for name in ("dt", "duration", "observe", "reward") if name not in given]
    if missing:
        raise TetherError(f"a Plant needs {' and '.join(missing)}.")
    return Keywords(**given)
