"""Collects a whole rollout of a JAX environment in one compiled call, leaving it on the devices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled, numerics
from tether.envs.adapters.jax_env import EnvState, JaxEnv, is_key
from tether.envs.batch import Batch
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.policy.controller import Explorer
from tether.rollout.collector import Collected, CollectorOptions, Position
from tether.rollout.record import PerEnv, Rollout
from tether.rollout.segment import acts_deterministically


class _Carry(NamedTuple):
    situation: EnvState
    memory: Array
    totals: Array


class CompiledCollector:
    """Its position is the environments' whole state, so a run resumes exactly. `batch` opens some for judging."""

    workers = 0

    def __init__(self, env: JaxEnv, batch: Callable[[], Batch], asked: CollectorOptions) -> None:
        self._env, self.batch, self._asked, placement = env, batch, asked, asked.placement
        with numerics():
            typed = jax.eval_shape(self._begin, np.int32(0))
            self._keyed = [is_key(x) for x in jax.tree.leaves(typed)]
            self._structure = jax.tree.structure(typed)
            stored = placement.shardings(jax.eval_shape(lambda seed: self._store(self._begin(seed)), np.int32(0)))
        self._start = Compiled(lambda seed: self._store(self._begin(seed)), out_shardings=stored)
        self._roll = Compiled(self._rollout, out_shardings=(stored, None, placement.whole))

    def collect(
        self, explorer: Explorer, position: Position, update: int, room: int, stop: Callable[[], bool]
    ) -> Collected:
        (length, num_envs), placement = self._asked.shape, self._asked.placement
        # The rollout is one call over all processes, so all make it or none.
        if placement.gather([stop()]).any():
            return Collected(None, 0, position)
        seed = np.int32(derive(self._asked.seed, Stream.NOISE, update))
        stored, rollout, faults = self._roll(explorer, PerEnv(position), seed)
        fields = [leaf.name("observation") for leaf in self._env.spaces.observation] + self._env.signal_names
        for field, first in zip([*fields, "the action mask"], placement.get(faults).tolist(), strict=True):
            if first >= 0:
                step, copy = divmod(first, num_envs)
                what = "leaves no legal action" if field == "the action mask" else "is NaN or infinite"
                raise RunFailed(f"copy {copy}, step {update * length + step + 1}: {field} {what}.")
        return Collected(rollout, length * num_envs // placement.processes, stored.value)

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        if position:
            return self._asked.placement.put(PerEnv(position)).value, True
        return self._start(np.int32(derive(self._asked.seed, Stream.TRAINING))).value, True

    def close(self) -> None:
        """There is nothing to release."""

    def _begin(self, seed: Array) -> _Carry:
        num_envs, actor = self._asked.shape[1], self._asked.explorer.controller.actor
        situation = jax.vmap(self._env.reset)(jax.random.split(jax.random.key(seed), num_envs))
        totals = jnp.zeros((num_envs, len(self._env.signal_names)))
        return _Carry(situation, jnp.asarray(actor.initial_memory(num_envs)), totals)

    def _store(self, carry: _Carry) -> PerEnv:
        """As plain arrays with the copies second, which can be divided among devices and saved."""
        leaves = enumerate(jax.tree.leaves(carry))
        return PerEnv({str(i): (jax.random.key_data(leaf) if is_key(leaf) else leaf)[None] for i, leaf in leaves})

    def _restore(self, stored: PerEnv) -> _Carry:
        leaves = ((stored.value[str(i)][0], keyed) for i, keyed in enumerate(self._keyed))
        return jax.tree.unflatten(self._structure, [jax.random.wrap_key_data(x) if keyed else x for x, keyed in leaves])

    def _rollout(self, explorer: Explorer, stored: PerEnv, seed: Array) -> tuple[PerEnv, Rollout, Array]:
        shape, placement, decode = self._asked.shape, self._asked.placement, self._env.spaces.actions.decode
        deterministic = (
            acts_deterministically(jnp.arange(shape[1])) & self._asked.deterministic & (explorer.random_share != 1)
        )

        def step(carry: _Carry, randomness: tuple[Array, Array]) -> tuple[_Carry, Rollout]:
            noise, keys = randomness
            before = carry.situation
            action, memory = explorer.act(before.observation, carry.memory, noise * ~deterministic[:, None])
            after, made = jax.vmap(self._env.step)(keys, before, decode(explorer.controller.squash(action)))
            totals, ended = carry.totals + made.rewards_and_costs, (made.terminated | made.truncated)[:, None]
            outcome = made.rewards_and_costs, made.terminated, made.truncated, made.next_observation
            row = Rollout(
                before.observation, carry.memory, action, *outcome, before.episode_step + 1, totals, deterministic
            )
            return _Carry(after, jnp.where(ended, 0, memory), jnp.where(ended, 0, totals)), row

        noise_key, step_key = jax.random.split(jax.random.key(seed))
        noise = explorer.shaped(jax.random.normal(noise_key, (*shape, explorer.noise_size)))
        carry, rollout = jax.lax.scan(step, self._restore(stored), (noise, jax.random.split(step_key, shape)))
        rollout = jax.lax.with_sharding_constraint(PerEnv(rollout), placement.shardings(PerEnv(rollout))).value
        return self._store(carry), rollout, self._first_faults(rollout)

    def _first_faults(self, rollout: Rollout) -> Array:
        """For each field, the flat index of the first step and copy at which it is unusable, or -1."""
        mask, choices = self._env.spaces.legal(rollout.observation), np.cumsum(self._env.spaces.actions.choices)[:-1]
        pairs = zip(rollout.observation.parts, rollout.next_observation.parts, strict=True)
        sound = [jnp.isfinite(before) & jnp.isfinite(after) for before, after in pairs]
        sound += list(jnp.moveaxis(jnp.isfinite(rollout.rewards_and_costs), -1, 0))
        legal = [rollout.episode_step > 0] if mask is None else [part.any(-1) for part in jnp.split(mask, choices, -1)]
        sound.append(jnp.stack(legal, -1))
        index = jnp.arange(rollout.episode_step.size).reshape(rollout.episode_step.shape)
        first = jnp.stack([jnp.where(x.all(tuple(range(2, x.ndim))), index.size, index).min() for x in sound])
        return jnp.where(first < index.size, first, -1)
