"""Plays a few episodes at random, and reports what an environment is like and what is wrong with it."""

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from tether.envs.adapters.serial import CURE
from tether.envs.batch import Batch, random_actions
from tether.envs.calls import mask_method, split_reset, split_step
from tether.envs.costs import Attributes
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.errors import RunFailed
from tether.spaces import Spaces

_REPEATED_STEPS = 200


@dataclass
class Findings:
    spaces: Spaces
    steps: int = 0
    seconds: float = 0.0
    lengths: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    costs: list[np.ndarray] = field(default_factory=list)  # each episode's sums
    spent: Any = 0.0  # each cost's sum over all steps
    negative: Any = False  # for each cost, whether some step's was
    uncounted: Any = False  # for each cost, whether it missed a state that ended an episode
    info_keys: set[str] = field(default_factory=set)
    faults: dict[str, str] = field(default_factory=dict)  # by kind, so that each is told once
    notes: list[str] = field(default_factory=list)


class _Watched:
    """Sees what the environment really returns, before it is converted."""

    def __init__(self, env: Any, findings: Findings) -> None:
        self.env, self.action_masks, self._findings = env, mask_method(env), findings

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(Attributes.of(self.env), name)

    def reset(self, *, seed: int) -> Any:
        observation, info = split_reset(self.env.reset(seed=seed))
        self._look(observation, self.env.observation_space, "observation")
        return observation, info

    def step(self, action: Any) -> Any:
        start = time.perf_counter()
        result = self.env.step(action)
        self._findings.seconds += time.perf_counter() - start
        observation, _, terminated, _, info = result = split_step(result)
        self._findings.info_keys.update(map(str, info))
        if not terminated:
            self._look(observation, self.env.observation_space, "observation")
        return result

    def _look(self, value: Any, space: Any, name: str) -> None:
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            for key, child in space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces):
                # A missing part is reported when the observation is converted.
                with contextlib.suppress(LookupError, TypeError):
                    self._look(value[key], child, f"{name}[{key!r}]")
        elif isinstance(space, gym.spaces.Box) and np.shape(value) == space.shape:
            with contextlib.suppress(ValueError, TypeError):
                self._compare(np.asarray(value).astype(np.result_type(space.dtype, np.float32)), space, name)

    def _compare(self, array: np.ndarray, space: Any, name: str) -> None:
        for entry in np.argwhere(np.atleast_1d((array < space.low) | (array > space.high)))[:1].tolist():
            # In full, since it may be outside by no more than rounding.
            found, low, high = (
                str(np.atleast_1d(x)[*entry]).removesuffix(".0") for x in (array, space.low, space.high)
            )
            words = f"{name}{entry} is {found}, outside its space's [{low}, {high}]. Widen the Box, or clip."
            self._findings.faults.setdefault(name, words)


def check(environment: Environment, episodes: int, longest: int, num_envs: int | None = None) -> Findings:
    findings = Findings(environment.spaces)
    for weight, words in [*environment.settle_num_envs(num_envs), *environment.concerns()]:
        if weight == "note":
            findings.notes.append(words)
        else:
            findings.faults[words] = words
    with contextlib.closing(environment.trial_batch(_Watched(environment.made, findings))) as batch:
        try:
            _play(batch, findings, episodes, longest)
            seconds = findings.seconds
            if _trace(batch) != _trace(batch):
                findings.faults["seed"] = (
                    "the seed is ignored: the same seed and actions gave different episodes, so runs cannot be "
                    "repeated. Call super().reset(seed=seed), draw only from self.np_random, and reset all state."
                )
            findings.seconds = seconds
        except RunFailed as error:
            findings.faults["failure"] = str(error).removesuffix(CURE).partition(" Mend the environment")[0]
    if findings.rewards and not any(findings.rewards):
        findings.notes.append("every reward was 0. If rewards are this rare, learning will be slow to start.")
    return findings


def _play(batch: Batch, findings: Findings, episodes: int, longest: int) -> None:
    rng, start = np.random.default_rng(0), time.perf_counter()
    batch.step_buffer.judging[0] = True
    batch.reset(0, Stream.PROBE)
    while len(findings.lengths) < episodes:
        batch.step(random_actions(batch, rng))
        findings.steps += batch.real_steps
        findings.rewards += batch.step_buffer.rewards_and_costs[batch.step_buffer.real, 0].tolist()
        findings.lengths += batch.step_buffer.episode_step[batch.ended].tolist()
        findings.returns += batch.totals[batch.ended, 0].tolist()
        findings.costs += list(batch.totals[batch.ended, 1:])
        findings.spent += batch.step_buffer.rewards_and_costs[:, 1:].sum(0)
        findings.negative |= (batch.step_buffer.rewards_and_costs[batch.step_buffer.real, 1:] < 0).any(0)
        findings.uncounted |= batch.step_buffer.uncounted[batch.ended, 1:].any(0)
        if (batch.step_buffer.episode_step[~batch.ended] >= longest).any():
            findings.faults["endless"] = (
                f"an episode had not ended after {longest:,} steps, and may never end (--longest plays on). "
                "Return truncated=True at some length, or train with --max-episode-steps."
            )
            break
    findings.seconds = findings.seconds or time.perf_counter() - start


def _trace(batch: Batch) -> list[bytes]:
    rng, seen = np.random.default_rng(1), []
    batch.reset(1, Stream.PROBE)
    for _ in range(_REPEATED_STEPS):
        seen += [array.tobytes() for array in batch.step_buffer.current.arrays]
        batch.step(random_actions(batch, rng))
        seen.append(batch.step_buffer.rewards_and_costs.tobytes())
    return seen
