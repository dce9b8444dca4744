"""Writes a policy as one C99 source file and its header."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from tether.errors import TetherError
from tether.exporting import c_text
from tether.exporting.c_text import Table
from tether.exporting.interface import Interface, Port
from tether.plain_actor import MOST_DEVIATIONS, NARROWEST, WIDEST, Layer, PlainActor
from tether.policy.controller import Explorer
from tether.policy.policy import Policy
from tether.spaces import Leaf

MARKER = "/* A policy, written by Tether."
_MOST_WEIGHTS = 4_000_000
# The largest whole numbers that a float and an int are sure to hold.
_MOST_IN_FLOAT, _MOST_IN_INT = 2**24, 2**15 - 1
_ACTIVATIONS = {"tanh": "tanhf(X)", "relu": "X > 0.0f ? X : 0.0f", "elu": "X > 0.0f ? X : expm1f(X)"}
_ACTIVATIONS["silu"] = "X * SIGMOID(X)"
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tether.exporting"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


class Array(NamedTuple):
    """A parameter of a step. It holds its `ports` flat, one after another."""

    name: str
    type: str
    ports: tuple[Port, ...]
    read: bool
    written: bool

    @property
    def size(self) -> int:
        return sum(port.size for port in self.ports)

    @property
    def parameter(self) -> str:
        return f"{'const ' * (not self.written)}{self.type} *{self.name}"

    @property
    def layout(self) -> list[str]:
        edges = itertools.pairwise(itertools.accumulate((port.size for port in self.ports), initial=0))
        return [
            f"{self.name}[{start}{f'..{stop - 1}' * (stop - start > 1)}]: {port.meaning}"
            + f"; of shape {port.shape}, row by row" * (len(port.shape) > 1)
            for port, (start, stop) in zip(self.ports, edges, strict=True)
        ]

    @property
    def lines(self) -> list[str]:
        return [line for text in self.layout for line in c_text.comment(text)]


def _plain(policy: Policy) -> PlainActor:
    """Or a refusal that names what C does not cover."""
    cure = "which export cannot write as C. Export it as ONNX, or ship the policy file."
    if policy.network.encoder is not None:
        raise TetherError(f"this policy uses your own encoder, {type(policy.network.encoder).__name__}, {cure}")
    seen = [leaf for leaf in policy.controller.actor.sees if leaf]
    for leaf in seen:
        if leaf.kind == "image":
            raise TetherError(f"{leaf.name('observation')} is an image, {cure}")
        if leaf.kind == "choice" and max(map(abs, (*leaf.low, *leaf.high, *leaf.choices))) >= _MOST_IN_FLOAT:
            raise TetherError(f"{leaf.name('observation')} has values that a float cannot tell apart, {cure}")
    for leaf in policy.spaces.actions.leaves:
        whole = leaf.kind == "box" and not leaf.dtype.startswith("float")
        if whole and max(map(abs, leaf.low + leaf.high)) > _MOST_IN_FLOAT:
            raise TetherError(f"{leaf.name('action')} has whole numbers that a float cannot tell apart, {cure}")
    if not (plain := Explorer(policy.controller).plain()):
        raise TetherError(f"this policy's network is of the kind {policy.network.name!r}, {cure}")
    return plain if plain.std.size else plain._replace(std_head=None)


def _rows(layer: Layer) -> np.ndarray:
    return np.vstack([layer.bias, layer.weight]).T


def _ranges(leaf: Leaf, scaling: np.ndarray) -> np.ndarray:
    """A bound that a float does not hold is moved inside."""
    (centre, reach, low, high), (least, most) = scaling, (side.ravel() for side in leaf.bounds)
    inner_low = np.where(low < least, np.nextafter(low, np.float32(np.inf)), low)
    inner_high = np.where(high > most, np.nextafter(high, np.float32(-np.inf)), high)
    return np.transpose([centre, reach, *np.where(inner_low <= inner_high, [inner_low, inner_high], [low, high])])


class Program:
    """`name` starts each of its identifiers."""

    def __init__(self, policy: Policy, interface: Interface, name: str) -> None:
        self._actor = actor = _plain(policy)
        self.name, self.samples, actions, torso = name, bool(policy.samples), actor.spaces.actions, actor.torso
        self._memory = policy.memory.size
        self._layers = [layer.weight.shape for layer in torso.layers]
        self._features = len(actor.head.weight) - self._memory
        # Two arrays take turns: the inputs are in the first, and each layer writes to the other.
        sizes = [*(inputs for inputs, _ in self._layers), self._features + self._memory, actions.noise_size]
        self._widths = max(sizes[::2]), max(sizes[1::2])
        choices = [
            x
            for leaf in (*(x.leaf for x in actor.inputs), *actions.leaves)
            if leaf.kind == "choice"
            for x in leaf.low + leaf.high
        ]
        longest = max(*self._widths, self._memory, *map(abs, choices))
        self._whole = "int" if 4 * longest <= _MOST_IN_INT else "long"
        self._inputs: list[dict[str, Any]] = []
        self.tables = [*self._input_tables(), *self._network_tables(), *self._action_tables()]
        if (count := sum(table.size for table in self.tables)) > _MOST_WEIGHTS:
            raise TetherError(f"this policy has {count:,} weights, and C is written for up to {_MOST_WEIGHTS:,}.")

        pairs = list(zip(actions.leaves, interface.actions, strict=True))
        boxes, discrete = (tuple(port for leaf, port in pairs if leaf.kind == kind) for kind in ("box", "choice"))
        memory = interface.memory and dataclasses.replace(
            interface.memory, meaning="zeros at the start of an episode, then as the step before left it"
        )
        arrays = [
            Array("observation", "float", tuple(interface.observations.values()), True, False),
            Array("mask", "unsigned char", (interface.mask,) if interface.mask else (), True, False),
            Array("noise", "float", (interface.noise,) if interface.noise else (), True, False),
            Array("memory", "float", (memory,) if memory else (), True, True),
            Array("action", "float", boxes, False, True),
            Array("choice" if boxes else "action", self._whole, discrete, False, True),
        ]
        self.arrays = [array for array in arrays if array.ports]

    def _input_tables(self) -> Iterator[Table]:
        start = feature = 0
        for index, (_, leaf, centre, factor) in enumerate(self._actor.inputs):
            table, width = f"input_{index}", sum(leaf.choices) or leaf.size
            if leaf.kind == "choice":
                held = np.full(leaf.size, -1) if centre is None else np.where(factor, -1, centre - np.array(leaf.low))  # type: ignore[arg-type]
                yield Table(table, self._whole, np.transpose([leaf.low, leaf.choices, held]))
            elif centre is not None and factor is not None:
                yield Table(table, "float", np.transpose([centre, factor]))
            else:
                table = ""
            places = {"start": start, "size": leaf.size, "feature": feature, "width": width}
            self._inputs.append({"kind": leaf.kind, "table": table, **places})
            start, feature = start + leaf.size, feature + width

    def _network_tables(self) -> Iterator[Table]:
        actor, torso = self._actor, self._actor.torso
        layers = {f"layer_{index}": layer for index, layer in enumerate(torso.layers)} | {"head": actor.head}
        if torso.from_input and torso.from_memory is not None:
            layers["from_input"] = torso.from_input
            layers["from_memory"] = Layer(torso.from_memory, np.zeros(3 * self._memory))
        if self.samples and actor.std_head:
            layers["spread_head"] = actor.std_head
        elif self.samples and actor.std.size:
            yield Table("spread", "float", actor.std)
        yield from (Table(name, "float", _rows(layer)) for name, layer in layers.items())

    def _action_tables(self) -> Iterator[Table]:
        spaces, actions = self._actor.spaces, self._actor.spaces.actions
        if actions.continuous:
            ranges = [_ranges(leaf, scaling) for leaf, _, scaling in actions.layout if leaf.kind == "box"]
            yield Table("ranges", "float", np.vstack(ranges))
        if actions.choices:
            least = [low for leaf in actions.leaves if leaf.kind == "choice" for low in leaf.low]
            yield Table("choices", self._whole, np.transpose([least, actions.choices, actions.mask_places[:, 0]]))
        seen = {each.place: entry for each, entry in zip(self._actor.inputs, self._inputs, strict=True)}
        if spaces.mask_leaves and seen.keys() >= set(spaces.mask_leaves):
            places = [seen[index]["start"] + np.arange(seen[index]["size"]) for index in spaces.mask_leaves]
            yield Table("mask_within", self._whole, np.concatenate(places))

    def parameters(self, with_noise: bool) -> str:
        return ", ".join(array.parameter for array in self.arrays if with_noise or array.name != "noise")

    @property
    def size(self) -> str:
        """On a processor of 32 bits."""
        actions = self._actor.spaces.actions
        stack = sum(self._widths) + 6 * self._memory + actions.size + actions.noise_size * self.samples
        constants = 4 * sum(table.size for table in self.tables)
        return f"{constants:,} bytes of constants, and about {4 * stack + 100:,} of stack"

    def text(self, template: str, about: Sequence[str] = (), evidence: Any = None) -> str:
        """`about` are the lines of its first comment."""
        actor, actions = self._actor, self._actor.spaces.actions
        boxes = [
            {"start": entries.start, "stop": entries.stop, "whole": not leaf.dtype.startswith("float")}
            for leaf, entries, _ in actions.layout
            if leaf.kind == "box"
        ]
        return _TEMPLATES.get_template(f"{template}.j2").render(
            marker=MARKER,
            about=about,
            evidence=c_text.strings(evidence),
            name=self.name,
            NAME=self.name.upper(),
            whole=self._whole,
            arrays=self.arrays,
            parameters=self.parameters,
            tables=self.tables,
            actor=actor,
            samples=self.samples,
            inputs=self._inputs,
            discrete_inputs=any(each["kind"] == "choice" for each in self._inputs),
            layers=self._layers,
            activation=_ACTIVATIONS[actor.torso.activation],
            widths=self._widths,
            features=self._features,
            memory=self._memory,
            outputs=actions.noise_size,
            continuous=actions.continuous,
            boxes=boxes,
            choices=len(actions.choices),
            most_values=max(actions.choices, default=0),
            masked=actor.spaces.masked,
            mask_within=any(table.name == "mask_within" for table in self.tables),
            clips=boxes or self.samples or any(x["kind"] == "box" and x["table"] for x in self._inputs),
            deviations=c_text.number(MOST_DEVIATIONS),
            narrowest=c_text.number(NARROWEST),
            widest=c_text.number(WIDEST),
        )
