"""Refuses a run that would not fit in memory, before anything large is allocated."""

import itertools
from pathlib import Path
from typing import NamedTuple

import psutil

from tether.algorithms.rule import Problem, Rule
from tether.errors import TetherError
from tether.experience.replay import transition_bytes

# Rough multiples: a rollout is held on the host, on the device and shuffled; a weight has gradients and moments.
_ROLLOUT_COPIES, _WEIGHT_COPIES = 3, 8
_BYTES_PER_ENVIRONMENT = 20_000


class _Need(NamedTuple):
    size: int  # in bytes
    what: str
    settings: str


def machine_bytes() -> int:
    """The machine's memory, or its container's share."""
    group = Path("/sys/fs/cgroup/memory.max")
    allowed = group.read_text().strip() if group.exists() else ""
    return min(psutil.virtual_memory().total, int(allowed) if allowed.isdigit() else 2**63)


def inputs(problem: Problem) -> int:
    return sum(sum(leaf.choices) if leaf.kind == "choice" else leaf.size for leaf in problem.spaces.observation)


def weight_count(problem: Problem, algorithm: Rule) -> int:
    """About, for the dense layers of actor and critic."""
    spaces, network = problem.spaces, problem.network
    dense = inputs(problem) - sum(leaf.size - 128 for leaf in spaces.observation if leaf.kind == "image")
    widths = (network.hidden, getattr(algorithm, "critic_hidden", network.hidden))
    layers = sum(a * b for w in widths for a, b in itertools.pairwise((dense, *w, spaces.actions.noise_size)))
    return layers + 12 * (network.memory or 0) ** 2


def require_room(problem: Problem, algorithm: Rule, sharers: int) -> None:
    """`sharers` is the number of machines, at most, that the batch and the buffer are spread over."""
    step = transition_bytes(problem.spaces, problem.signals)
    width = inputs(problem) + 4 * sum(problem.network.hidden) + 12 * (problem.network.memory or 0)
    floats = 4 * (width + 3 * problem.spaces.actions.noise_size)
    batch, buffer = problem.rollout * problem.copies, getattr(algorithm, "buffer_size", 0)
    replayed = getattr(algorithm, "critic_steps", 0) * getattr(algorithm, "critic_batch", 0)
    held = batch * (_ROLLOUT_COPIES * step + floats) + problem.copies * _BYTES_PER_ENVIRONMENT
    needs = [
        _Need(held // sharers, f"a batch of {problem.copies:,} copies × {problem.rollout:,} steps", "envs or rollout"),
        _Need(buffer * step // sharers, f"a replay buffer of {buffer:,} steps", "buffer_size"),
        _Need(replayed * (step + floats), f"replaying {replayed:,} samples an update", "critic_steps or critic_batch"),
        _Need(4 * _WEIGHT_COPIES * weight_count(problem, algorithm), "the networks", "hidden or memory"),
    ]
    total, largest = sum(need.size for need in needs), max(needs)
    if total > 0.9 * machine_bytes():
        raise TetherError(
            f"{largest.what} would need about {largest.size / 1e9:,.1f} GB of memory, and the whole run "
            f"{total / 1e9:,.1f} GB; this machine has {machine_bytes() / 1e9:,.1f} GB. Lower {largest.settings}."
        )
