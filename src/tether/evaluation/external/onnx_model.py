"""Runs an ONNX file as a controller: one that Tether exported, or any with an observation in and an action out."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tether.envs.environment import Environment
from tether.errors import TetherError, import_extra
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.external.onnx_units import Units, action_units, in_environments_units
from tether.spaces import Leaf, Spaces, nest, port_names

# NumPy's names for the ONNX types whose names differ.
_NUMPY_TYPES = {"float": "float32", "double": "float64"}
# The inputs that a model may have beside the observation.
_OTHER_INPUTS = ("mask", "memory", "noise")


class OnnxModel(ExternalController):
    def __init__(self, path: Path) -> None:
        self._model = _Model(path)
        super().__init__(self._model, path.name)
        self.title = self._model.title
        self.samples = "noise" in self._model.inputs

    def connect(self, spaces: Spaces) -> None:
        self._model.connect(spaces)

    def check(self, environment: Environment, sample: bool) -> None:
        if sample and not self.samples:
            raise TetherError(f"{self.title} has no input named noise, so it cannot sample. Leave sample out.")
        self.connect(environment.spaces)
        # A model that Tether exported takes raw observations, as its policy does, so it needs no normaliser.
        if not self._model.is_from_tether:
            super().check(environment, sample)


class _ActionOutput(NamedTuple):
    """The output of a model that gives one leaf of the action. A leaf is one array of a nested space."""

    name: str
    units: Units
    leaf: Leaf


class _Model:
    """An ONNX Runtime session, as an object with `reset` and `act`. `connect` must be called before those."""

    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        onnx = import_extra("onnx", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # only fatal errors
        try:
            self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            self._proto = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:
            raise TetherError(f"{path} cannot be run as an ONNX model: {error!s:.300}") from error
        self.title = f"the model {path.name}"
        self.is_from_tether = "tether" in self._session.get_modelmeta().custom_metadata_map
        if self.is_from_tether and "fallback" in [port.name for port in self._session.get_outputs()]:
            raise TetherError(f"{path} hands over to a fallback that is not in it. Give its policy file instead.")
        self.inputs = {port.name: port for port in self._session.get_inputs()}
        self._output_names = [port.name for port in self._session.get_outputs()]

    def connect(self, spaces: Spaces) -> None:
        """Match the model's inputs and outputs to an environment's spaces.

        Raises:
            TetherError: They do not match.
        """
        self._observation_inputs = self._match_inputs(spaces)
        self._action_leaves = spaces.actions.leaves
        self._action_outputs = [
            _ActionOutput(name=name, units=action_units(self._proto, name, leaf, self.title), leaf=leaf)
            for name, leaf in zip(self._action_output_names(), self._action_leaves, strict=True)
        ]

    def _match_inputs(self, spaces: Spaces) -> dict[str, Leaf]:
        """Find the leaf of the observation that each input takes."""
        input_names = [name for name in self.inputs if name not in _OTHER_INPUTS]
        standard_names = port_names("observation", spaces.measured)
        # An input may be named after a key of a dictionary observation, or as Tether's exports name it.
        leaves_by_name = {leaf.key: leaf for leaf in spaces.measured if len(leaf.path) == 1}
        # A single input may have any name.
        is_single = len(input_names) == len(standard_names) == 1
        leaves_by_name.update(zip(input_names if is_single else standard_names, spaces.measured, strict=True))

        for name in input_names:
            if name not in leaves_by_name:
                known_names = ", ".join([*standard_names, *_OTHER_INPUTS])
                raise TetherError(f"{self.title} has the input {name!r:.60}, which is none of these: {known_names}.")
            self._check_shape(name, leaves_by_name[name])
        return {name: leaves_by_name[name] for name in input_names}

    def _check_shape(self, name: str, leaf: Leaf) -> None:
        """An input may have the leaf's shape, or be flat. Axes of length 1 do not count."""
        port = self.inputs[name]
        input_shape = [length for length in _shape_of(port) if length != 1]
        leaf_shape = [length for length in leaf.shape if length != 1]
        if input_shape not in ([leaf.size], leaf_shape):
            raise TetherError(
                f"{self.title} does not fit: its input {name!r:.60} has the shape {port.shape}, "
                f"and {leaf.name('observation')} has {list(leaf.shape)}."
            )

    def _action_output_names(self) -> list[str]:
        """The outputs that are named as Tether's exports name them, or else the first output."""
        standard_names = port_names("action", self._action_leaves)
        if set(standard_names) <= set(self._output_names):
            return standard_names
        if len(standard_names) > 1:
            raise TetherError(f"{self.title} needs an output for each part of the action: {', '.join(standard_names)}.")
        return self._output_names[:1]

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._memory = np.zeros(_shape_of(self.inputs["memory"])) if "memory" in self.inputs else None

    def act(self, observation: Any, deterministic: bool, mask: np.ndarray | None = None) -> Any:
        values: dict[str, Any] = {name: leaf.pick(observation) for name, leaf in self._observation_inputs.items()}
        values["memory"] = self._memory
        values["mask"] = mask
        if "noise" in self.inputs:
            shape = _shape_of(self.inputs["noise"])
            values["noise"] = np.zeros(shape) if deterministic else self._rng.standard_normal(shape)
        feed = {
            name: np.reshape(values[name], _shape_of(port)).astype(_dtype_of(port))
            for name, port in self.inputs.items()
        }

        results = dict(zip(self._output_names, self._session.run(None, feed), strict=True))
        self._memory = results.get("next_memory")
        parts = [
            in_environments_units(results[output.name], output.units, output.leaf) for output in self._action_outputs
        ]
        return nest(self._action_leaves, parts)


def _dtype_of(port: Any) -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _NUMPY_TYPES.get(name, name)


def _shape_of(port: Any) -> list[int]:
    """An input's shape for one observation. An axis that has no fixed length is taken to be the batch axis."""
    return [length if isinstance(length, int) else 1 for length in port.shape]
