"""An ONNX file as a controller: one that Tether wrote, or any with an observation in and an action out."""

from pathlib import Path
from typing import Any

import numpy as np

from tether.envs.environment import Environment
from tether.errors import TetherError, import_extra
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.external.onnx_units import action_units, in_environments_units
from tether.spaces import Leaf, Spaces, nest, port_names

_TYPES = {"float": "float32", "double": "float64"}
_BESIDE = ("mask", "memory", "noise")


def _type(port: Any) -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _TYPES.get(name, name)


def _sides(port: Any) -> list[int]:
    """An axis of any length is taken to be the batch's."""
    return [side if isinstance(side, int) else 1 for side in port.shape]


class OnnxModel(ExternalController):
    def __init__(self, path: Path) -> None:
        self._model = _Model(path)
        super().__init__(self._model, path.name)
        self.title = self._model.title
        self.samples = "noise" in self._model.inputs

    def check(self, environment: Environment, sample: bool) -> None:
        if sample and not self.samples:
            raise TetherError(f"{self.title} has no input named noise, so it cannot sample. Leave sample out.")
        self._model.connect(environment.spaces)
        # A model that Tether wrote takes raw observations, as its policy does.
        if not self._model.is_tethers:
            super().check(environment, sample)


class _Model:
    """The file, as an object with `reset` and `act`."""

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        onnx = import_extra("onnx", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        try:
            self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            self._proto = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:
            raise TetherError(f"{path} cannot be run as an ONNX model: {error!s:.300}") from error
        self.title = f"the model {path.name}"
        self.is_tethers = "tether" in self._session.get_modelmeta().custom_metadata_map
        self.inputs = {port.name: port for port in self._session.get_inputs()}
        self._outputs = [port.name for port in self._session.get_outputs()]

    def connect(self, spaces: Spaces) -> None:
        """Matches its inputs and outputs to an environment's spaces, or refuses."""
        wanted = [name for name in self.inputs if name not in _BESIDE]
        names = port_names("observation", spaces.observation)
        known = {leaf.key: leaf for leaf in spaces.observation if len(leaf.path) == 1}
        # A single input may have any name.
        known |= dict(zip(wanted if len(wanted) == len(names) == 1 else names, spaces.observation, strict=True))
        for name in wanted:
            if name not in known:
                raise TetherError(
                    f"{self.title} has the input {name!r:.60}, which is none of these: {', '.join([*names, *_BESIDE])}."
                )
            leaf = known[name]
            sides = [side for side in _sides(self.inputs[name]) if side != 1]
            if sides not in ([leaf.size], [side for side in leaf.shape if side != 1]):
                raise TetherError(
                    f"{self.title} does not fit: its input {name!r:.60} has the shape {self.inputs[name].shape}, "
                    f"and {leaf.name('observation')} has {list(leaf.shape)}."
                )
        self._observed = {name: known[name] for name in wanted}
        self._leaves = spaces.actions.leaves
        self._actions = [
            (name, action_units(self._proto, name, leaf, self.title), leaf)
            for name, leaf in zip(self._action_outputs(self._leaves), self._leaves, strict=True)
        ]

    def _action_outputs(self, leaves: tuple[Leaf, ...]) -> list[str]:
        names = port_names("action", leaves)
        if set(names) <= set(self._outputs):
            return names
        if len(names) > 1:
            raise TetherError(f"{self.title} needs an output for each part of the action: {', '.join(names)}.")
        return self._outputs[:1]

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._memory = np.zeros(_sides(self.inputs["memory"])) if "memory" in self.inputs else None

    def act(self, observation: Any, deterministic: bool, mask: np.ndarray | None = None) -> Any:
        values: dict[str, Any] = {name: leaf.pick(observation) for name, leaf in self._observed.items()}
        values |= {"memory": self._memory, "mask": mask}
        if "noise" in self.inputs:
            shape = _sides(self.inputs["noise"])
            values["noise"] = np.zeros(shape) if deterministic else self._rng.standard_normal(shape)
        fed = {name: np.reshape(values[name], _sides(x)).astype(_type(x)) for name, x in self.inputs.items()}
        results = dict(zip(self._outputs, self._session.run(None, fed), strict=True))
        self._memory = results.get("next_memory")
        parts = [in_environments_units(results[name], units, leaf) for name, units, leaf in self._actions]
        return nest(self._leaves, parts)
