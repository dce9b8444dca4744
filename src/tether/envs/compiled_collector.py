"""Collects a whole rollout of a JAX environment in one compiled call, leaving it on the devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled, numerics
from tether.envs.collector import Collected
from tether.envs.jax_env import JaxEnv, Situation, is_key
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.experience.rollout import PerCopy, Rollout, acts_greedily, take
from tether.networks.actor import Controller


class _Carry(NamedTuple):
    situation: Situation
    memory: Array
    totals: Array


class CompiledCollector:
    """Its position is the environments' whole state, so a run resumes exactly.

    `placement` moves trees between the host and the devices, and says how they are divided. With `greedy`, some
    copies act greedily.
    """

    _carry: PerCopy

    def __init__(
        self, env: JaxEnv, controller: Controller, shape: tuple[int, int], seed: int, placement: Any, greedy: bool
    ) -> None:
        self._env, (self._length, self._copies), self._seed, self._placement = env, shape, seed, placement
        self._memory_size = controller.actor.torso.memory_size
        self._greedy = acts_greedily(np.arange(self._copies)) & greedy
        with numerics():
            typed = jax.eval_shape(self._begin, np.int32(0))
            self._keyed = [is_key(x) for x in jax.tree.leaves(typed)]
            self._structure = jax.tree.structure(typed)
            self._stored = jax.eval_shape(lambda seed: self._store(self._begin(seed)), np.int32(0))
        self._roll = Compiled(self._rollout, out_shardings=(placement.shardings(self._stored), None, placement.whole))

    def collect(self, controller: Controller, update: int, budget: int, stop: Callable[[], bool]) -> Collected:
        # The rollout is one call over all processes, so all make it or none.
        if self._placement.gather([stop()]).any():
            return Collected(None, 0)
        carry, rollout, faults = self._roll(controller, self._carry, np.int32(derive(self._seed, Stream.NOISE, update)))
        fields = [leaf.name("observation") for leaf in self._env.spaces.observation] + self._env.signal_names
        for field, first in zip([*fields, "the action mask"], self._placement.get(faults).tolist(), strict=True):
            if first >= 0:
                step, copy = divmod(first, self._copies)
                what = "leaves no legal action" if field == "the action mask" else "is NaN or infinite"
                raise RunFailed(f"copy {copy}, step {update * self._length + step + 1}: {field} {what}.")
        self._uncommitted = carry
        return Collected(rollout, self._length * self._copies // self._placement.processes)

    def commit(self) -> None:
        self._carry = self._uncommitted

    def position(self) -> dict[str, np.ndarray]:
        return {str(index): array for index, array in enumerate(self._placement.get(self._carry).value)}

    def start(self, position: dict[str, np.ndarray] | None) -> bool:
        if position is not None:
            self._carry = self._placement.put(PerCopy([position[str(i)] for i in range(len(position))]))
            return True
        begin = Compiled(
            lambda seed: self._store(self._begin(seed)), out_shardings=self._placement.shardings(self._stored)
        )
        self._carry = begin(np.int32(derive(self._seed, Stream.TRAINING)))
        return True

    def _begin(self, seed: Array) -> _Carry:
        situation = jax.vmap(self._env.reset)(jax.random.split(jax.random.key(seed), self._copies))
        signals = len(self._env.signal_names)
        return _Carry(situation, jnp.zeros((self._copies, self._memory_size)), jnp.zeros((self._copies, signals)))

    def _store(self, carry: _Carry) -> PerCopy:
        """As plain arrays with the copies second, which can be divided among devices and saved."""
        leaves = zip(jax.tree.leaves(carry), self._keyed, strict=True)
        return PerCopy([(jax.random.key_data(leaf) if keyed else leaf)[None] for leaf, keyed in leaves])

    def _restore(self, stored: PerCopy) -> _Carry:
        leaves = zip(take(stored.value, 0), self._keyed, strict=True)
        return jax.tree.unflatten(self._structure, [jax.random.wrap_key_data(x) if keyed else x for x, keyed in leaves])

    def _rollout(self, controller: Controller, stored: PerCopy, seed: Array) -> tuple[PerCopy, Rollout, Array]:
        greedy = jnp.asarray(self._greedy) & (controller.epsilon is None or controller.epsilon != 1)

        def step(carry: _Carry, randomness: tuple[Array, Array]) -> tuple[_Carry, Rollout]:
            noise, keys = randomness
            before = carry.situation
            action, memory = controller.act(before.observation, carry.memory, noise * ~greedy[:, None])
            after, made = jax.vmap(self._env.step)(keys, before, controller.squash(action))
            totals, ended = carry.totals + made.signals, (made.terminated | made.truncated)[:, None]
            row = Rollout(
                observation=before.observation,
                memory=carry.memory,
                action=action,
                signals=made.signals,
                terminated=made.terminated,
                truncated=made.truncated,
                next_observation=made.reached,
                age=before.age + 1,
                totals=totals,
                greedy=greedy,
            )
            return _Carry(after, jnp.where(ended, 0, memory), jnp.where(ended, 0, totals)), row

        shape, (noise_key, step_key) = (self._length, self._copies), jax.random.split(jax.random.key(seed))
        noise = controller.held(jax.random.normal(noise_key, (*shape, controller.noise_size)))
        carry, rollout = jax.lax.scan(step, self._restore(stored), (noise, jax.random.split(step_key, shape)))
        rollout = jax.lax.with_sharding_constraint(PerCopy(rollout), self._placement.shardings(PerCopy(rollout))).value
        return self._store(carry), rollout, self._first_faults(rollout)

    def _first_faults(self, rollout: Rollout) -> Array:
        """For each field, the flat index of the first step and copy at which it is unusable, or -1."""
        mask, choices = rollout.observation.mask, np.cumsum(self._env.spaces.actions.choices)[:-1]
        pairs = zip(rollout.observation.parts, rollout.next_observation.parts, strict=True)
        sound = [jnp.isfinite(before) & jnp.isfinite(after) for before, after in pairs]
        sound += list(jnp.moveaxis(jnp.isfinite(rollout.signals), -1, 0))
        legal = [rollout.age > 0] if mask is None else [part.any(-1) for part in jnp.split(mask, choices, -1)]
        sound.append(jnp.stack(legal, -1))
        index = jnp.arange(rollout.age.size).reshape(rollout.age.shape)
        first = jnp.stack([jnp.where(x.all(tuple(range(2, x.ndim))), index.size, index).min() for x in sound])
        return jnp.where(first < index.size, first, -1)
