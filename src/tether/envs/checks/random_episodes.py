"""Plays a few episodes with random actions for `tether check`, and collects their statistics and faults."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from tether.envs.adapters.serial import REPLACE_FAILED_ADVICE
from tether.envs.batch import Batch, random_actions
from tether.envs.calls import mask_method, split_reset, split_step
from tether.envs.checks.concerns import without_advice
from tether.envs.costs import WrapperAttributes
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.errors import RunFailed
from tether.spaces import Spaces

# This many steps are played twice, to see whether a seed repeats them.
_REPLAYED_STEPS = 200


@dataclass
class Findings:
    """What the random episodes showed.

    `spent`, `negative` and `uncounted` are scalars until the first step, and then have one entry for each cost.
    """

    spaces: Spaces
    steps: int = 0
    seconds: float = 0.0  # in the environment's own `step`, where that can be timed
    lengths: list[int] = field(default_factory=list)  # of each finished episode
    returns: list[float] = field(default_factory=list)  # of each finished episode
    rewards: list[float] = field(default_factory=list)  # of each step
    costs: list[np.ndarray] = field(default_factory=list)  # each finished episode's sum of each cost
    spent: Any = 0.0  # the cost's sum over all steps
    negative: Any = False  # whether the cost was negative on some step
    uncounted: Any = False  # whether the cost may have been worse at an episode's end than was counted
    info_keys: set[str] = field(default_factory=set)
    faults: dict[str, str] = field(default_factory=dict)  # messages by kind of fault, so that each is reported once
    notes: list[str] = field(default_factory=list)


class _Inspector:
    """A wrapper that times an environment's steps, and checks its observations before Tether converts them."""

    def __init__(self, env: Any, findings: Findings) -> None:
        self.env = env
        self.action_masks = mask_method(env)
        self._findings = findings

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(WrapperAttributes.of(self.env), name)

    def reset(self, *, seed: int) -> Any:
        observation, info = split_reset(self.env.reset(seed=seed))
        self._check_bounds(observation, self.env.observation_space, "observation")
        return observation, info

    def step(self, action: Any) -> Any:
        start = time.perf_counter()
        result = self.env.step(action)
        self._findings.seconds += time.perf_counter() - start
        observation, reward, terminated, truncated, info = split_step(result)
        self._findings.info_keys.update(map(str, info))
        # Nothing is learned from a terminal observation, so it may be anything.
        if not terminated:
            self._check_bounds(observation, self.env.observation_space, "observation")
        return observation, reward, terminated, truncated, info

    def _check_bounds(self, value: Any, space: Any, name: str) -> None:
        """A missing or malformed part is skipped here, because it is reported when the observation is converted."""
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            subspaces = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
            for key, subspace in subspaces:
                with contextlib.suppress(LookupError, TypeError):
                    self._check_bounds(value[key], subspace, f"{name}[{key!r}]")
        elif isinstance(space, gym.spaces.Box) and np.shape(value) == space.shape:
            with contextlib.suppress(ValueError, TypeError):
                array = np.asarray(value).astype(np.result_type(space.dtype, np.float32))
                self._check_box(array, space, name)

    def _check_box(self, array: np.ndarray, space: Any, name: str) -> None:
        outside = np.argwhere(np.atleast_1d((array < space.low) | (array > space.high)))
        if len(outside) == 0:
            return
        entry = outside[0].tolist()

        def in_full(values: np.ndarray) -> str:
            # All the digits are shown, since the value may be outside by no more than a rounding error.
            return str(np.atleast_1d(values)[*entry]).removesuffix(".0")

        bounds = f"[{in_full(space.low)}, {in_full(space.high)}]"
        message = f"{name}{entry} is {in_full(array)}, outside its space's {bounds}. Widen the Box, or clip."
        self._findings.faults.setdefault(name, message)


def check(environment: Environment, episodes: int, longest: int, num_envs: int | None = None) -> Findings:
    """Run the checks that come before training, and then play random episodes.

    Args:
        longest: An episode that reaches this many steps is reported as endless.
        num_envs: How many parallel environments a run would have. With 1, no second instance is tried.
    """
    findings = Findings(spaces=environment.spaces)
    for concern in [*environment.resolve_num_envs(num_envs), *environment.concerns()]:
        if concern.severity == "note":
            findings.notes.append(concern.message)
        else:
            findings.faults[concern.message] = concern.message
    with contextlib.closing(environment.trial_batch(_Inspector(environment.made, findings))) as batch:
        try:
            _play_episodes(batch, findings, episodes, longest)
            _check_seed(batch, findings)
        except RunFailed as error:
            findings.faults["failure"] = without_advice(str(error).removesuffix(REPLACE_FAILED_ADVICE))
    if findings.rewards and not any(findings.rewards):
        findings.notes.append("every reward was 0. If rewards are this rare, learning will be slow to start.")
    return findings


def _play_episodes(batch: Batch, findings: Findings, episodes: int, max_steps: int) -> None:
    rng = np.random.default_rng(0)
    start = time.perf_counter()
    # This asks the simulator to fill in `uncounted`.
    batch.step_buffer.is_evaluating[0] = True
    batch.reset(0, Stream.PROBE)
    while len(findings.lengths) < episodes:
        batch.step(random_actions(batch, rng))
        _record_step(batch, findings)
        if (batch.step_buffer.episode_step[~batch.ended] >= max_steps).any():
            findings.faults["endless"] = (
                f"an episode had not ended after {max_steps:,} steps, and may never end (--longest plays on). "
                "Return truncated=True at some length, or train with --max-episode-steps."
            )
            break
    if not findings.seconds:
        # Only a plain environment is stepped through the inspector, so any other kind is timed as a whole.
        findings.seconds = time.perf_counter() - start


def _record_step(batch: Batch, findings: Findings) -> None:
    step_buffer = batch.step_buffer
    # Here and in `totals` and `uncounted`, a row is an environment, column 0 is the reward, and the costs follow.
    rewards = step_buffer.rewards_and_costs[:, 0]
    costs = step_buffer.rewards_and_costs[:, 1:]
    findings.steps += batch.real_steps
    findings.rewards += rewards[step_buffer.real].tolist()
    findings.lengths += step_buffer.episode_step[batch.ended].tolist()
    findings.returns += batch.totals[batch.ended, 0].tolist()
    findings.costs += list(batch.totals[batch.ended, 1:])
    findings.spent += costs.sum(0)
    findings.negative |= (costs[step_buffer.real] < 0).any(0)
    findings.uncounted |= step_buffer.uncounted[batch.ended, 1:].any(0)


def _check_seed(batch: Batch, findings: Findings) -> None:
    seconds_before = findings.seconds
    first = _trace(batch)
    second = _trace(batch)
    if first != second:
        findings.faults["seed"] = (
            "the seed is ignored: the same seed and actions gave different episodes, so runs cannot be "
            "repeated. Call super().reset(seed=seed), draw only from self.np_random, and reset all state."
        )
    # These steps are not counted in `steps`, so their time must not be counted either.
    findings.seconds = seconds_before


def _trace(batch: Batch) -> list[bytes]:
    """Play a fixed seed and fixed actions, and return the bytes of all the observations, rewards and costs."""
    rng = np.random.default_rng(1)
    batch.reset(1, Stream.PROBE)
    trace = []
    for _ in range(_REPLAYED_STEPS):
        trace += [array.tobytes() for array in batch.step_buffer.current.arrays]
        batch.step(random_actions(batch, rng))
        trace.append(batch.step_buffer.rewards_and_costs.tobytes())
    return trace
