"""The names, types and shapes of an exported model's inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tether.policy.policy import Policy
from tether.spaces import LAST_ACTION, Leaf, port_names


@dataclass(frozen=True)
class Port:
    """One input or output of an exported model.

    Attributes:
        name: The name of the input or output in an ONNX model.
        dtype: The NumPy name of its type, such as `float32`.
        shape: Its shape, without the batch axis that an ONNX model puts first.
        meaning: A short description of what it holds.
        labels: The name and the unit of each entry, if the policy was trained on a `Plant`.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    meaning: str
    labels: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Interface:
    """The inputs and outputs of an exported policy, which `tether.export` returns.

    Print it to see how to call the exported file. Each input or output is a `Port`, which has a `name`, a `dtype`, a
    `shape` and a `meaning`.

    Attributes:
        observations: An input for each array of the observation, keyed by the array's index in the flattened
            observation space. Arrays that only the critic sees are left out.
        actions: An output for each array of the action, in the environment's units.
        mask: The input that marks the legal discrete actions, or None if the policy takes no separate mask.
        memory: The input for the policy's memory, or None if the policy has none. It is zero at an episode's start.
        noise: The input for standard normal noise, or None if the policy acts deterministically.
        next_memory: The output to pass as `memory` at the next step, or None if the policy has no memory.
        outside_training: The output that says whether the observation is far outside all that training saw. It is
            None if the observation has no real numbers.
        guard_acts: The output that says whether a guard acts, or None if the policy has none. It is named `fallback`
            if the caller must then apply its own fallback's action, and otherwise `guard`.
        checked_by: The runtime or the compiler with which the file was checked against `policy.act`. It is empty if
            the file could not be checked.
        summary: For a C file, lines that describe its function, whose arrays are laid out differently from the ports.
            They are printed in place of the ports. For an ONNX model it is empty.
        verdicts: The status of each limit, as the exported file states it.
    """

    observations: dict[int, Port]
    actions: tuple[Port, ...]
    mask: Port | None
    memory: Port | None
    noise: Port | None
    next_memory: Port | None
    outside_training: Port | None = None
    guard_acts: Port | None = None
    checked_by: str = ""
    summary: tuple[str, ...] = ()
    verdicts: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(policy: Policy) -> "Interface":
        """The ports that an export of this policy has."""
        spaces = policy.spaces
        actor_indices = policy.network.actor_leaves(spaces)
        observation_leaves = [spaces.observation[index] for index in actor_indices]
        observation_dtypes = [leaf.stored.name for leaf in observation_leaves]
        observations = _leaf_ports("observation", observation_leaves, observation_dtypes, "as the environment gives it")
        action_dtypes = [leaf.dtype for leaf in spaces.actions.leaves]

        mask_size = sum(spaces.actions.choices) if spaces.masked else 0
        memory_size = policy.memory.size
        noise_size = spaces.actions.noise_size if policy.samples else 0
        outside_training = Port(
            "outside_training", "bool", (), "true if the observation is far outside all that training saw"
        )
        guard_acts = Port("guard", "bool", (), "true if the action is that of the guard's fallback")
        if not policy.network.fallback:
            last = f"{LAST_ACTION}:{LAST_ACTION + spaces.actions.size}"
            guard_acts = Port(
                "fallback", "bool", (), f"if true, apply your fallback's action, and write it to next_memory[:, {last}]"
            )
        return Interface(
            outside_training=outside_training if policy.entries.size else None,
            guard_acts=guard_acts if policy.network.guard else None,
            observations=dict(zip(actor_indices, observations, strict=True)),
            actions=_leaf_ports("action", spaces.actions.leaves, action_dtypes, "ready for the environment"),
            mask=_vector_port("mask", "bool", mask_size, "true for each legal value"),
            memory=_vector_port("memory", "float32", memory_size, "zeros at the start of an episode, then next_memory"),
            noise=_vector_port("noise", "float32", noise_size, "standard normal, new at each step"),
            next_memory=_vector_port("next_memory", "float32", memory_size, "the memory to give at the next step"),
        )

    @property
    def inputs(self) -> tuple[Port, ...]:
        """Every input, in the order in which an ONNX model takes them."""
        ports = (*self.observations.values(), self.mask, self.memory, self.noise)
        return tuple(port for port in ports if port is not None)

    @property
    def flags(self) -> tuple[Port, ...]:
        """The outputs that tell the caller about the step."""
        return tuple(port for port in (self.outside_training, self.guard_acts) if port is not None)

    @property
    def outputs(self) -> tuple[Port, ...]:
        """Every output, in the order in which an ONNX model returns them."""
        return tuple(port for port in (*self.actions, self.next_memory, *self.flags) if port is not None)

    def __str__(self) -> str:
        if self.summary:
            return "\n".join(self.summary)
        ports = self.inputs + self.outputs
        name_width = max(len(port.name) for port in ports)
        type_width = max(len(_batched_type(port)) for port in ports)

        def table_row(direction: str, port: Port) -> str:
            return f"{direction:6}  {port.name:{name_width}}  {_batched_type(port):{type_width}}  {port.meaning}"

        rows = [table_row("input", port) for port in self.inputs]
        rows += [table_row("output", port) for port in self.outputs]
        return "\n".join(rows)


def _batched_type(port: Port) -> str:
    """The type and shape as in `float32[batch, 4]`."""
    axes = ", ".join(["batch", *map(str, port.shape)])
    return f"{port.dtype}[{axes}]"


def _vector_port(name: str, dtype: str, size: int, meaning: str) -> Port | None:
    """A port with one axis, or None if it would be empty."""
    return Port(name=name, dtype=dtype, shape=(size,), meaning=meaning) if size else None


def _leaf_ports(root: str, leaves: Sequence[Leaf], dtypes: Sequence[str], note: str) -> tuple[Port, ...]:
    """A port for each array of an observation or an action. Discrete values are always `int64`."""
    ports = []
    for name, leaf, dtype in zip(port_names(root, leaves), leaves, dtypes, strict=True):
        port_dtype = "int64" if leaf.kind == "choice" else dtype
        meaning = ", ".join(leaf.labels) or f"{leaf.name(root)}, {note}"
        ports.append(Port(name=name, dtype=port_dtype, shape=leaf.shape, meaning=meaning, labels=tuple(leaf.labels)))
    return tuple(ports)
