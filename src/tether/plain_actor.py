"""A small actor as plain arrays. It acts in NumPy, with no JAX, so a worker can hold it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.spaces import Leaf, Observation, Spaces

MOST_DEVIATIONS = 10.0
# The spread stays between these, so an entropy bonus cannot inflate it for ever, nor a precise task bring it to zero.
NARROWEST, WIDEST = 1e-4, 2.0
_BLOCK = 16
_LEAST, _MOST = np.array(-MOST_DEVIATIONS, np.float32), np.array(MOST_DEVIATIONS, np.float32)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "silu": lambda x: x * _sigmoid(x),
}


def std_of(weight: Any) -> Any:
    """The standard deviation that a weight stands for, in NumPy or JAX."""
    xp = weight.__array_namespace__()
    return NARROWEST + WIDEST / (1 + xp.exp(-xp.maximum(weight, -30)))


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = x @ self.weight
        y += self.bias
        return y


class Input(NamedTuple):
    """A leaf that the actor sees, flat. Where `centre` is given, each entry is measured from that, times `factor`.

    For a choice, a factor is 1, or 0 for an entry that is held at its centre.
    """

    place: int
    leaf: Leaf
    centre: np.ndarray | None
    factor: np.ndarray | None

    def features(self, part: np.ndarray) -> np.ndarray:
        leaf = self.leaf
        x = part if len(leaf.shape) == 1 else part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size)
        if leaf.kind == "box":
            return x if self.centre is None else np.minimum(np.maximum((x - self.centre) * self.factor, _LEAST), _MOST)
        x = x if self.centre is None else np.where(self.factor, x, self.centre)  # type: ignore[arg-type]
        return (x.repeat(leaf.choices, -1) == leaf.codes).astype(np.float32)


class PlainTorso(NamedTuple):
    """Dense layers, and then the two halves of a gated recurrent unit if there is memory."""

    layers: tuple[Layer, ...]
    activation: str
    from_input: Layer | None = None
    from_memory: np.ndarray | None = None

    def step(self, x: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        activation = _ACTIVATIONS[self.activation]
        for layer in self.layers:
            x = activation(layer(x))
        if self.from_input is None:
            return x, memory
        driven, held, size = self.from_input(x), memory @ self.from_memory, memory.shape[-1]
        gates = _sigmoid(driven[..., : 2 * size] + held[..., : 2 * size])
        candidate = np.tanh(driven[..., 2 * size :] + gates[..., size:] * held[..., 2 * size :])
        memory = candidate + gates[..., :size] * (memory - candidate)
        return np.concatenate([x, memory], -1), memory


class PlainActor(NamedTuple):
    """With a `std_head`, that gives the spread's weight, and `spread` is not used.

    A share `epsilon` of sampled actions is drawn uniformly. Its noise then has one more number, which comes first.
    """

    spaces: Spaces
    inputs: tuple[Input, ...]
    torso: PlainTorso
    head: Layer
    std: np.ndarray
    std_head: Layer | None
    squashed: bool
    epsilon: float = 0.0

    def dice(self, noise: np.ndarray) -> np.ndarray:
        """What `act` samples with, made from standard normal noise for any number of steps at once.

        It has the continuous entries' noise, Gumbel noise for the choices, and with an epsilon a uniform continuous
        action and a flag to take it.
        """
        actions = self.spaces.actions
        own = noise[..., -actions.noise_size :]
        if not (actions.choices or self.epsilon):
            return own
        from scipy.special import erf

        even = erf(noise / math.sqrt(2))
        continuous, choices = np.split(even[..., -actions.noise_size :], [actions.continuous], -1)
        parts = [own[..., : actions.continuous], -np.log(-np.log(np.clip(0.5 + 0.5 * choices, 1e-7, 1 - 1e-7)))]
        if self.epsilon:
            parts.append(np.arctanh(np.clip(continuous, -0.9999, 0.9999)) if self.squashed else continuous)
            parts.append((0.5 + 0.5 * even[..., :1] < self.epsilon) | (self.epsilon == 1))
        return np.concatenate(parts, -1, dtype=np.float32)

    def act(self, seen: Observation, memory: np.ndarray, dice: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The raw action and the next memory, for any leading axes. It is greedy without `dice`."""
        actions, pieces = self.spaces.actions, [each.features(seen.parts[each.place]) for each in self.inputs]
        features, memory = self.torso.step(pieces[0] if len(pieces) == 1 else np.concatenate(pieces, -1), memory)
        outputs, continuous = self.head(features), actions.continuous
        if dice is not None:
            spread = std_of(self.std_head(features)) if self.std_head else self.std
            if actions.choices or self.epsilon:
                outputs[..., :continuous] += spread * dice[..., :continuous]
                if self.epsilon:
                    strays = dice[..., -1:] > 0
                    np.copyto(outputs[..., :continuous], dice[..., actions.noise_size : -1], where=strays)
                    np.copyto(outputs[..., continuous:], 0, where=strays)
                outputs[..., continuous:] += dice[..., continuous : actions.noise_size]
            else:
                outputs += spread * dice
        if not actions.choices:
            return outputs, memory
        mask, legal = self.spaces.legal(seen), actions.real_values
        if mask is not None:
            legal = mask[..., actions.mask_places] & legal
        scores = outputs[..., continuous:].reshape(*outputs.shape[:-1], *legal.shape[-2:])
        chosen = np.where(legal, scores, -np.inf).argmax(-1)
        return np.concatenate([outputs[..., :continuous], chosen], -1, dtype=np.float32, casting="unsafe"), memory


class InBlocks:
    """Acts for some `rows` of a batch, and gives each the very bits that it would get beside any other rows.

    A matrix product may round a row differently by its place and by the matrix's height. So rows keep their places in
    blocks of one height, and the rest of a block is padding.
    """

    def __init__(self, actor: PlainActor, rows: range, num_envs: int) -> None:
        height = min(num_envs, _BLOCK)
        start = rows.start % height
        self._act, self._own = actor.act, slice(start, start + len(rows))
        self._shape = -(-self._own.stop // height), height
        self._whole, self._pads = len(rows) == math.prod(self._shape), list[tuple[np.ndarray, np.ndarray]]()

    def __call__(self, seen: Observation, memory: np.ndarray, dice: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        given = memory, dice, *seen.arrays
        if self._whole and self._shape[0] == 1:
            return self._act(seen, memory, dice)
        self._pads = self._pads or list(map(self._pad, given))
        for (_, own), array in zip(self._pads, given, strict=True):
            own[...] = array
        (padded_memory, padded_dice, *arrays), count = (padded for padded, _ in self._pads), len(seen.parts)
        padded = Observation(tuple(arrays[:count]), *arrays[count:])
        action, remembered = self._act(padded, padded_memory, padded_dice)
        return self._rows(action), self._rows(remembered).copy() if memory.size else memory

    def _pad(self, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks, height = self._shape
        padded = np.zeros((blocks * height, *like.shape[1:]), like.dtype)
        return padded if blocks == 1 else padded.reshape(*self._shape, *like.shape[1:]), padded[self._own]

    def _rows(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, array.shape[-1])[self._own]
