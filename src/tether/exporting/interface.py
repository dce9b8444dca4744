"""The names, types and shapes of an exported model's inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tether.policy.policy import Policy
from tether.spaces import Leaf, port_names


@dataclass(frozen=True)
class Port:
    """One input or output. `shape` leaves out the batch axis, which comes first."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    meaning: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Interface:
    """`observations` is keyed by the leaf's index in its space, and lacks the leaves that only the critic sees."""

    observations: dict[int, Port]
    actions: tuple[Port, ...]
    mask: Port | None
    memory: Port | None
    noise: Port | None
    next_memory: Port | None
    checked_by: str = ""  # what ran the file beside `policy.act`, if anything could
    summary: tuple[str, ...] = ()  # shown in place of the ports, where the file lays them out otherwise
    verdicts: dict[str, str] = field(default_factory=dict)  # the status of each limit, as the file states it

    @staticmethod
    def of(policy: Policy) -> "Interface":
        spaces = policy.spaces
        visible = policy.network.actor_leaves(spaces)
        seen, actions = [spaces.observation[index] for index in visible], spaces.actions
        memory_size = policy.memory.size

        def vector(name: str, dtype: str, size: int, meaning: str) -> Port | None:
            return Port(name, dtype, (size,), meaning) if size else None

        observations = _ports("observation", seen, [leaf.stored.name for leaf in seen], "as the environment gives it")
        return Interface(
            dict(zip(visible, observations, strict=True)),
            _ports("action", actions.leaves, [leaf.dtype for leaf in actions.leaves], "ready for the environment"),
            vector("mask", "bool", sum(actions.choices) * spaces.masked, "true for each legal value"),
            vector("memory", "float32", memory_size, "zeros at the start of an episode, then next_memory"),
            vector("noise", "float32", actions.noise_size * policy.samples, "standard normal, new at each step"),
            vector("next_memory", "float32", memory_size, "the memory to give at the next step"),
        )

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(filter(None, (*self.observations.values(), self.mask, self.memory, self.noise)))

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(filter(None, (*self.actions, self.next_memory)))

    def __str__(self) -> str:
        if self.summary:
            return "\n".join(self.summary)

        def form(port: Port) -> str:
            return f"{port.dtype}[{', '.join(map(str, ('batch', *port.shape)))}]"

        ports = self.inputs + self.outputs
        names, forms = max(len(port.name) for port in ports), max(len(form(port)) for port in ports)
        return "\n".join(
            f"{side:6}  {port.name:{names}}  {form(port):{forms}}  {port.meaning}"
            for side, group in (("input", self.inputs), ("output", self.outputs))
            for port in group
        )


def _ports(root: str, leaves: Sequence[Leaf], dtypes: Sequence[str], note: str) -> tuple[Port, ...]:
    return tuple(
        Port(name, "int64" if leaf.kind == "choice" else dtype, leaf.shape, f"{leaf.name(root)}, {note}")
        for name, leaf, dtype in zip(port_names(root, leaves), leaves, dtypes, strict=True)
    )
