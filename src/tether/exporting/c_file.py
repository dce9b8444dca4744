"""Writes a policy as one C99 source file and its header.

The computation is translated from the controller's trace. This module adds the parameters and the checks of the inputs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jinja2
import numpy as np

from tether.errors import TetherError
from tether.exporting import c_statements, c_text, traced_step
from tether.exporting.c_statements import Output, Value, in_array
from tether.exporting.c_text import Table
from tether.exporting.interface import Interface, Port
from tether.policy.controller import Controller
from tether.policy.jaxprs import Unsupported
from tether.policy.lowering import lower
from tether.policy.policy import Policy
from tether.policy.program import Program
from tether.spaces import LAST_ACTION, Leaf, Spaces

MARKER = "/* A policy, written by Tether."
_MAX_WEIGHTS = 4_000_000
# The largest whole numbers that a float and an int are sure to hold.
_MAX_IN_FLOAT = 2**24
_MAX_IN_INT = 2**15 - 1
_NOT_IN_C = "which export cannot write as C. Export it as ONNX, or ship the policy file."
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tether.exporting"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


class Parameter(NamedTuple):
    """An array that the C function takes. It holds its `ports` flat, one after another."""

    name: str
    type: str
    ports: tuple[Port, ...]
    read: bool = False
    written: bool = False

    @property
    def size(self) -> int:
        return sum(port.size for port in self.ports)

    @property
    def declaration(self) -> str:
        qualifier = "" if self.written else "const "
        return f"{qualifier}{self.type} *{self.name}"

    def start_of(self, port: Port) -> int:
        return sum(earlier.size for earlier in self.ports[: self.ports.index(port)])

    @property
    def layout(self) -> list[str]:
        """A line for each port, or for each of its entries that has a name, which says what lies at those indices."""
        lines = []
        for port in self.ports:
            start = self.start_of(port)
            if port.labels:
                lines += [f"{self.name}[{index}]: {label}" for index, label in enumerate(port.labels, start)]
                continue
            indices = f"{start}..{start + port.size - 1}" if port.size > 1 else str(start)
            order = f"; of shape {port.shape}, row by row" if len(port.shape) > 1 else ""
            lines.append(f"{self.name}[{indices}]: {port.meaning}{order}")
        return lines

    @property
    def comment_lines(self) -> list[str]:
        return [line for text in self.layout for line in c_text.comment(text)]


class CFile:
    """A policy's C source and header. `name` starts each of their identifiers."""

    def __init__(self, policy: Policy, interface: Interface, name: str) -> None:
        _require_expressible(policy)
        self.name = name
        self._samples = bool(policy.samples)
        self._policy = policy
        self._spaces = policy.spaces
        self.interface = interface
        self._integer_type = _integer_type(policy)
        self.parameters = _parameters(policy.spaces, interface, self._integer_type)
        self._body = c_statements.body_of(_lowered(policy, interface), self._inputs(), self._outputs(), name)
        self._check_tables = self._tables_for_checks()

    def signature(self, with_noise: bool) -> str:
        return ", ".join(each.declaration for each in self.parameters if with_noise or each.name != "noise")

    @property
    def memory_needs(self) -> str:
        """On a processor of 32 bits."""
        noise = self.interface.noise
        stack_entries = sum(array.size for array in self._body.locals) + (noise.size if noise else 0)
        constant_bytes = 4 * sum(table.size for table in (*self._body.tables, *self._check_tables))
        return f"{constant_bytes:,} bytes of constants, and about {4 * stack_entries + 100:,} of stack"

    def text(self, template: str, about: Sequence[str] = (), evidence: Any = None, **more: Any) -> str:
        """`about` has the lines of its first comment, and `more` has any further values for the template."""
        return _TEMPLATES.get_template(f"{template}.j2").render(
            **more,
            period=self._spaces.time_step,
            period_comment=" ".join(c_text.comment(f"The time between two steps, {self._period_unit}.")),
            marker=MARKER,
            about=about,
            evidence=c_text.strings(evidence),
            name=self.name,
            NAME=self.name.upper(),
            parameters=self.parameters,
            signature=self.signature,
            samples=self._samples,
            noise_size=self._spaces.actions.noise_size,
            guarded=bool(self._policy.network.guard),
            hands_over=bool(self._policy.network.guard and not self._policy.network.fallback),
            action_size=self._spaces.actions.size,
            last_action=LAST_ACTION,
            masked=self._spaces.masked,
            checks={table.name: table for table in self._check_tables},
            body=self._body,
            code="\n".join(self._body.lines),
        )

    @property
    def _period_unit(self) -> str:
        return f"in {self._spaces.time_unit}" if self._spaces.time_unit else "in the plant's unit"

    def _parameter_of(self, port: Port) -> Parameter:
        return next(parameter for parameter in self.parameters if port in parameter.ports)

    def _inputs(self) -> list[Value]:
        """In the order of `Interface.inputs`."""
        interface = self.interface
        values = []
        for port in interface.observations.values():
            value = in_array("observation", self._parameter_of(port).start_of(port))
            values.append(value if port.dtype == "float32" else _converted(value, "((long){})"))
        if interface.mask:
            values.append(_converted(in_array("mask"), "({} != 0)"))
        values += [in_array(port.name) for port in (interface.memory, interface.noise) if port]
        return values

    def _outputs(self) -> list[Output]:
        outputs = []
        for port in self.interface.actions:
            parameter = self._parameter_of(port)
            outputs.append(Output(parameter.name, parameter.start_of(port), parameter.type))
        if self.interface.next_memory:
            outputs.append(Output("memory", 0, "float"))
        return outputs

    def _tables_for_checks(self) -> list[Table]:
        """The template says what the columns of each are."""
        spaces = self._spaces
        positions = {}
        for index, port in self.interface.observations.items():
            positions[index] = self._parameter_of(port).start_of(port) + np.arange(port.size)
        tables = []
        if self.interface.outside_training:
            bounds = np.tile(np.array([-_MAX_IN_FLOAT, _MAX_IN_FLOAT], np.float32), (self.parameters[0].size, 1))
            real_entries = np.concatenate([positions[index] for index in self._policy.entries.indices])
            bounds[real_entries] = np.transpose(self._policy.input_range)
            tables.append(Table("input_bounds", "float", bounds))
        discrete_entries = [
            np.transpose([positions[index], leaf.low, leaf.high])
            for index, leaf in enumerate(spaces.observation)
            if index in positions and leaf.kind == "choice"
        ]
        if discrete_entries:
            tables.append(Table("discrete_entries", "long", np.vstack(discrete_entries)))
        has_inner_mask = bool(spaces.mask_leaves) and positions.keys() >= set(spaces.mask_leaves)
        if has_inner_mask:
            tables.append(Table("inner_mask", "long", np.concatenate([positions[i] for i in spaces.mask_leaves])))
        if has_inner_mask or self.interface.mask:
            tables.append(Table("choice_edges", "long", np.cumsum([0, *spaces.actions.choices])))
        return tables


def _converted(value: Value, expression: str) -> Value:
    return Value(lambda index: expression.format(value.entry(index)))


def _require_expressible(policy: Policy) -> None:
    """Refuse what C does not cover, by name."""
    if policy.network.encoder is not None:
        raise TetherError(f"this policy uses your own encoder, {type(policy.network.encoder).__name__}, {_NOT_IN_C}")
    for leaf in filter(None, policy.controller.visible_leaves):
        if leaf.kind == "image":
            raise TetherError(f"{leaf.name('observation')} is an image, {_NOT_IN_C}")
        if leaf.kind == "choice" and max(map(abs, (*leaf.low, *leaf.high, *leaf.choices))) >= _MAX_IN_FLOAT:
            raise TetherError(f"{leaf.name('observation')} has values that a float cannot tell apart, {_NOT_IN_C}")
    for leaf in policy.spaces.actions.leaves:
        is_integer_box = leaf.kind == "box" and not leaf.dtype.startswith("float")
        if is_integer_box and max(map(abs, leaf.low + leaf.high)) > _MAX_IN_FLOAT:
            raise TetherError(f"{leaf.name('action')} has whole numbers that a float cannot tell apart, {_NOT_IN_C}")
    weight_count = sum(array.size for array in jax.tree.leaves(policy.controller.actor))
    if weight_count > _MAX_WEIGHTS:
        raise TetherError(f"this policy has {weight_count:,} weights, and C is written for up to {_MAX_WEIGHTS:,}.")


def _integer_type(policy: Policy) -> str:
    """The type of a discrete action. An int may have only 16 bits."""
    leaves = [*filter(None, policy.controller.visible_leaves), *policy.spaces.actions.leaves]
    bounds = [bound for leaf in leaves if leaf.kind == "choice" for bound in leaf.low + leaf.high]
    return "int" if 4 * max(map(abs, bounds), default=0) <= _MAX_IN_INT else "long"


def _parameters(spaces: Spaces, interface: Interface, integer_type: str) -> list[Parameter]:
    def ports_of(kind: str) -> tuple[Port, ...]:
        pairs = zip(spaces.actions.leaves, interface.actions, strict=True)
        return tuple(port for leaf, port in pairs if leaf.kind == kind)

    def if_present(port: Port | None) -> tuple[Port, ...]:
        return (port,) if port else ()

    meaning = "zeros at the start of an episode, then as the step before left it"
    memory = interface.memory and dataclasses.replace(interface.memory, meaning=meaning)
    parameters = [
        Parameter("observation", "float", tuple(interface.observations.values()), read=True),
        Parameter("mask", "unsigned char", if_present(interface.mask), read=True),
        Parameter("noise", "float", if_present(interface.noise), read=True),
        Parameter("memory", "float", if_present(memory), read=True, written=True),
        Parameter("action", "float", ports_of("box"), written=True),
        Parameter("choice" if ports_of("box") else "action", integer_type, ports_of("choice"), written=True),
    ]
    return [parameter for parameter in parameters if parameter.ports]


def _lowered(policy: Policy, interface: Interface) -> Program:
    leaves = policy.spaces.actions.leaves

    def step(controller: Controller, inputs: traced_step.Inputs) -> list[Any]:
        outputs = traced_step.outputs(controller, inputs)
        with jax.named_scope("Scale"):
            actions = [_inside_bounds(leaf, part) for leaf, part in zip(leaves, outputs, strict=False)]
        return [*actions, *outputs[len(leaves) :]]

    try:
        program = lower(step, policy.controller, traced_step.input_shapes(policy, interface, batch=()))
    except Unsupported as error:
        raise TetherError(f"this policy's {policy.network.name} network uses {error}, {_NOT_IN_C}") from error
    return program.with_weights(jax.tree.leaves(policy.controller))


def _inside_bounds(leaf: Leaf, action: Any) -> Any:
    """A float may not hold the bound of a float64 action. The nearest float inside the bounds then takes its place."""
    if leaf.kind != "box":
        return action
    low, high = leaf.bounds
    with np.errstate(over="ignore"):
        rounded_low, rounded_high = np.float32(low), np.float32(high)
    inner_low = np.where(rounded_low < low, np.nextafter(rounded_low, np.float32(np.inf)), rounded_low)
    inner_high = np.where(rounded_high > high, np.nextafter(rounded_high, np.float32(-np.inf)), rounded_high)
    is_moved = (inner_low <= inner_high) & ((inner_low != rounded_low) | (inner_high != rounded_high))
    if not is_moved.any():
        return action
    largest = np.finfo(np.float32).max
    bounds = np.clip(np.where(is_moved, [inner_low, inner_high], [rounded_low, rounded_high]), -largest, largest)
    return jnp.clip(action, *bounds)
