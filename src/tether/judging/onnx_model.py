"""An ONNX file as a controller: one that Tether wrote, or any with an observation in and an action out."""

from pathlib import Path
from typing import Any

import numpy as np

from tether.errors import TetherError, import_extra
from tether.judging.external import External
from tether.spaces import Leaf, Observation, Spaces, nest, port_names

_TYPES = {"float": "float32", "double": "float64"}
_BESIDE = ("mask", "memory", "noise")


def _type(port: Any) -> str:
    name = port.type.removeprefix("tensor(").removesuffix(")")
    return _TYPES.get(name, name)


def _sides(port: Any) -> list[int]:
    """An axis of any length is taken to be the batch's."""
    return [side if isinstance(side, int) else 1 for side in port.shape]


class OnnxModel(External):
    def __init__(self, path: Path) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            self._session = runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise TetherError(f"{path} cannot be run as an ONNX model: {error!s:.300}") from error
        self.name, self.title = path.name, f"the model {path.name}"
        self._inputs = {port.name: port for port in self._session.get_inputs()}
        self._outputs = [port.name for port in self._session.get_outputs()]
        self.samples = "noise" in self._inputs

    def check(self, spaces: Spaces, sample: bool) -> None:
        if sample and not self.samples:
            raise TetherError(f"{self.title} has no input named noise, so it cannot sample. Leave sample out.")
        wanted = [name for name in self._inputs if name not in _BESIDE]
        names = port_names("observation", spaces.observation)
        known = {leaf.key: index for index, leaf in enumerate(spaces.observation) if len(leaf.path) == 1}
        known |= dict(zip(wanted * (len(wanted) == len(names) == 1) or names, range(len(names)), strict=True))
        for name in wanted:
            if name not in known:
                raise TetherError(
                    f"{self.title} has the input {name!r:.60}, which is none of these: {', '.join([*names, *_BESIDE])}."
                )
            leaf, sides = spaces.observation[known[name]], [side for side in _sides(self._inputs[name]) if side != 1]
            if sides not in ([leaf.size], [side for side in leaf.shape if side != 1]):
                raise TetherError(
                    f"{self.title} does not fit: its input {name!r:.60} has the shape {self._inputs[name].shape}, "
                    f"and {leaf.name('observation')} has {list(leaf.shape)}."
                )
        self._observed, self._actions = {name: known[name] for name in wanted}, self._named(spaces.actions.leaves)

    def _named(self, leaves: tuple[Leaf, ...]) -> list[str]:
        names = port_names("action", leaves)
        if set(names) <= set(self._outputs):
            return names
        if len(names) > 1:
            raise TetherError(f"{self.title} needs an output for each part of the action: {', '.join(names)}.")
        return self._outputs[:1]

    def reset(self) -> None:
        self._memory = np.zeros(_sides(self._inputs["memory"])) if "memory" in self._inputs else None

    def choose(self, spaces: Spaces, seen: Observation, rng: np.random.Generator | None) -> Any:
        values = {name: seen.parts[index] for name, index in self._observed.items()}
        values |= {"memory": self._memory, "mask": spaces.legal(seen)}
        if self.samples:
            values["noise"] = (rng.standard_normal if rng else np.zeros)(_sides(self._inputs["noise"]))
        fed = {name: np.reshape(values[name], _sides(x)).astype(_type(x)) for name, x in self._inputs.items()}
        results = dict(zip(self._outputs, self._session.run(None, fed), strict=True))
        self._memory = results.get("next_memory")
        return nest(spaces.actions.leaves, [results[name] for name in self._actions])
