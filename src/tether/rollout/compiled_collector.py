"""Collects a whole rollout of a JAX environment in one compiled call, and leaves it on the devices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled, numerics
from tether.envs.adapters.jax_env import EnvState, is_key
from tether.envs.adapters.jax_simulator import JaxEnvironment
from tether.envs.batch import Batch
from tether.envs.seeds import Stream, derive_seed
from tether.errors import RunFailed
from tether.policy.explorers import Explorer
from tether.rollout.collector import Collected, CollectorOptions, Position
from tether.rollout.record import PerEnv, Rollout
from tether.rollout.segment import acts_deterministically

_MAX_EVALUATION_ENVS = 64


class _Carry(NamedTuple):
    env_state: EnvState
    memory: Array  # the controller's
    totals: Array  # each episode's sums of the reward and the costs so far


class CompiledCollector:
    """A `Collector` that runs the behaviour policy (the explorer) and the environments together in JAX.

    The position, which is what it saves between rollouts, is the environments' whole state. So a run resumes exactly.
    """

    workers = 0

    def __init__(self, environment: JaxEnvironment, options: CollectorOptions) -> None:
        self._environment = environment
        self._env = environment.jax_env
        self._options = options
        placement = options.placement

        def start(seed: Array) -> PerEnv:
            return self._store(self._first_carry(seed))

        with numerics():
            carry = jax.eval_shape(self._first_carry, np.int32(0))
            shardings = placement.shardings(jax.eval_shape(start, np.int32(0)))
        self._leaf_is_key = [is_key(leaf) for leaf in jax.tree.leaves(carry)]
        self._carry_structure = jax.tree.structure(carry)
        self._start = Compiled(start, out_shardings=shardings)
        self._collect = Compiled(self._rollout, out_shardings=(shardings, None, placement.whole))

    def collect(
        self, explorer: Explorer, position: Position, index: int, max_steps: int, stop: Callable[[], bool]
    ) -> Collected:
        length, num_envs = self._options.shape
        placement = self._options.placement
        # The rollout is one call over all processes, so either all of them make it or none.
        if placement.gather([stop()]).any():
            return Collected(None, 0, position)
        seed = np.int32(derive_seed(self._options.seed, Stream.NOISE, index))
        policy_version = np.int32(self._options.policy_version(index))
        stored, rollout, faults = self._collect(explorer, PerEnv(position), seed, policy_version)
        fields = [leaf.name("observation") for leaf in self._env.spaces.observation] + self._env.column_names
        problems = [f"{field} is NaN or infinite" for field in fields] + ["the action mask leaves no legal action"]
        for problem, first_fault in zip(problems, placement.get(faults).tolist(), strict=True):
            if first_fault >= 0:
                step, env_index = divmod(first_fault, num_envs)
                raise RunFailed(f"environment {env_index}, step {index * length + step + 1}: {problem}.")
        return Collected(rollout, length * num_envs // placement.processes, stored.value)

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        if position:
            return self._options.placement.put(PerEnv(position)).value, True
        return self._start(np.int32(derive_seed(self._options.seed, Stream.TRAINING))).value, True

    def batch(self) -> Batch:
        return self._environment.open(min(self._options.shape[1], _MAX_EVALUATION_ENVS))

    def close(self) -> None:
        """There is nothing to release."""

    def _first_carry(self, seed: Array) -> _Carry:
        num_envs = self._options.shape[1]
        env_state = jax.vmap(self._env.reset)(jax.random.split(jax.random.key(seed), num_envs))
        memory = jnp.asarray(self._options.explorer.controller.initial_memory(num_envs))
        return _Carry(env_state, memory, totals=jnp.zeros((num_envs, len(self._env.column_names))))

    def _store(self, carry: _Carry) -> PerEnv:
        """As plain arrays with the environments on their second axis, which can be divided among devices and saved."""
        arrays = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(carry)]
        return PerEnv({str(index): array[None] for index, array in enumerate(arrays)})

    def _restore(self, stored: PerEnv) -> _Carry:
        leaves = []
        for index, leaf_is_key in enumerate(self._leaf_is_key):
            array = stored.value[str(index)][0]
            leaves.append(jax.random.wrap_key_data(array) if leaf_is_key else array)
        return jax.tree.unflatten(self._carry_structure, leaves)

    def _rollout(
        self, explorer: Explorer, stored: PerEnv, seed: Array, policy_version: Array
    ) -> tuple[PerEnv, Rollout, Array]:
        shape = self._options.shape  # (steps, environments)
        deterministic = acts_deterministically(jnp.arange(shape[1])) & self._options.deterministic
        deterministic &= explorer.random_share != 1  # none is deterministic while all actions are uniformly random

        def step(carry: _Carry, randomness: tuple[Array, Array]) -> tuple[_Carry, Rollout]:
            variates, keys = randomness  # the random numbers for the actions, and the keys for the environments
            env_state = carry.env_state
            control, next_memory = explorer.step(env_state.observation, carry.memory, variates)
            next_env_state, transition = jax.vmap(self._env.step)(keys, env_state, control.environment_action)
            totals = carry.totals + transition.rewards_and_costs
            row = Rollout(
                observation=env_state.observation,
                memory=carry.memory,
                action=control.action,
                applied_action=self._env.spaces.actions.clipped(control.applied_action),
                log_prob=explorer.log_prob(control.distribution.normalised(), control.action),
                policy_version=jnp.full(shape[1], policy_version),
                rewards_and_costs=transition.rewards_and_costs,
                terminated=transition.terminated,
                truncated=transition.truncated,
                next_observation=transition.next_observation,
                episode_step=env_state.episode_step + 1,
                totals=totals,
                deterministic=deterministic,
            )
            ended = row.ended[:, None]
            return _Carry(next_env_state, jnp.where(ended, 0, next_memory), jnp.where(ended, 0, totals)), row

        noise_key, step_key = jax.random.split(jax.random.key(seed))
        noise = explorer.correlated(jax.random.normal(noise_key, (*shape, explorer.noise_size)))
        variates = explorer.variates(jnp.where(deterministic[:, None], explorer.deterministic_noise(), noise))
        carry, rollout = jax.lax.scan(step, self._restore(stored), (variates, jax.random.split(step_key, shape)))
        shardings = self._options.placement.shardings(PerEnv(rollout))
        rollout = jax.lax.with_sharding_constraint(PerEnv(rollout), shardings).value
        return self._store(carry), rollout, self._first_faults(rollout)

    def _first_faults(self, rollout: Rollout) -> Array:
        """The flat index of the first step and environment at which each field is unusable, or -1.

        The fields are, in order: each array of the observation, the reward, each cost, and the action mask.
        """
        spaces = self._env.spaces
        observations = zip(rollout.observation.parts, rollout.next_observation.parts, strict=True)
        usable = [jnp.isfinite(before) & jnp.isfinite(after) for before, after in observations]
        usable += list(jnp.moveaxis(jnp.isfinite(rollout.rewards_and_costs), -1, 0))
        mask = spaces.legal(rollout.observation)
        if mask is None:
            usable.append(jnp.ones(rollout.episode_step.shape, bool))
        else:
            choice_masks = jnp.split(mask, np.cumsum(spaces.actions.choices)[:-1], -1)
            usable.append(jnp.stack([choice_mask.any(-1) for choice_mask in choice_masks], -1))
        index = jnp.arange(rollout.episode_step.size).reshape(rollout.episode_step.shape)
        first = jnp.stack(
            [jnp.where(flags.all(tuple(range(2, flags.ndim))), index.size, index).min() for flags in usable]
        )
        return jnp.where(first < index.size, first, -1)
