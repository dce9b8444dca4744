"""The one training loop: collect, update, yield."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms.rule import Problem, Rule
from tether.compiling import Compiled, numerics
from tether.envs.batch import Batch
from tether.envs.collector import Collector, HostCollector
from tether.envs.compiled_collector import CompiledCollector
from tether.envs.environment import Environment
from tether.envs.pool import usable_cores
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.networks.actor import Controller
from tether.training import candidates, capacity, metrics
from tether.training.candidates import Candidate
from tether.training.placement import Placement, choose_devices
from tether.training.plan import Plan

# From about this many weights, or with images or a JAX environment, a GPU repays its transfers.
_HEAVY_WEIGHTS = 500_000
_EVALUATION_COPIES = 64


class Learner(NamedTuple):
    """All the arrays that an update changes."""

    rule: Any
    objective: Objective


class Result(NamedTuple):
    report: Any
    tally: metrics.Tally
    standing: metrics.Standing
    finite: Array


@dataclass
class Progress:
    """What a run has done so far, besides its arrays."""

    updates: int = 0
    steps: int = 0
    seconds: float = 0.0
    recent: list[list[float]] = field(default_factory=list)


def update_function(algorithm: Rule) -> Callable[..., tuple[Learner, Result]]:
    def update(learner: Learner, rollout: Rollout, seed: Array, progress: Array) -> tuple[Learner, Result]:
        objective = learner.objective.seeing(rollout)
        learned = rollout._replace(signals=objective.gauge.signals(rollout))
        state, report = algorithm.update(learner.rule, learned, jax.random.key(seed), objective, progress)
        watched = jax.tree.leaves((state.controller, state.critic))
        finite = jnp.isfinite(sum(array.sum() for array in watched))
        return Learner(state, objective), Result(
            report, metrics.Tally.of(rollout), metrics.Standing.of(objective), finite
        )

    return update


class Trainer:
    """Holds a run between updates. `controller` is always the last sound policy, on the host."""

    def __init__(self, plan: Plan, environment: Environment, machines: int = 1) -> None:
        self.plan, self.environment = plan, environment
        options, (rollout, copies) = plan.options, plan.shape
        problem = Problem(environment.spaces, plan.network, 1 + len(plan.limits), copies, rollout)
        capacity.require_room(problem, plan.algorithm, machines)
        self._large = capacity.weight_count(problem, plan.algorithm) > _HEAVY_WEIGHTS or any(
            leaf.kind == "image" for leaf in environment.spaces.observation
        )
        self.placement = Placement(choose_devices(options.device, self._large or environment.kind == "jax", copies))
        with numerics(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            state = plan.algorithm.init(np.random.default_rng(derive(options.seed, Stream.WEIGHTS)), problem)
            objective = Objective.create(plan.limits, plan.enforce, options.steps, plan.steers_greedy(environment))
        self.fresh = self.placement.blank(Learner(state, objective))
        self.controller: Controller = self.fresh.rule.controller
        self.progress, self.candidates = Progress(), list[Candidate]()
        self.sound, self.workers, self._cores = True, 0, max(1, usable_cores() * machines // options.processes)
        self._batch: Batch | None = None

    def start(self, learner: Learner, position: dict[str, np.ndarray] | None = None) -> bool:
        """Opens the environments. False if they could not be brought back to `position`."""
        plan, placement, (rollout, copies) = self.plan, self.placement, self.plan.shape
        self.controller = jax.tree.map(np.array, learner.rule.controller)
        self.learner = placement.put(learner)
        del self.fresh
        shardings = placement.shardings(self.learner), placement.whole
        self._update = Compiled(update_function(plan.algorithm), donate_argnums=0, out_shardings=shardings)
        own, seed, greedy = copies // placement.processes, plan.options.seed, learner.objective.gauge.greedy
        self.collector: Collector
        if self.environment.kind == "jax":
            self.collector = CompiledCollector(
                self.environment.jax, self.controller, plan.shape, seed, placement, greedy
            )
        else:
            first, steps = placement.rank * own, (plan.options.steps - self.progress.steps) // placement.processes
            if plan.options.workers is None:
                self._batch, self.workers = self.environment.open_fastest(own, steps, self._cores, first)
            else:
                self.workers = min(plan.options.workers, own - 1)
                self._batch = self.environment.open(own, workers=self.workers, first_copy=first)
            device = placement.local_device if self._large else None
            self.collector = HostCollector(self._batch, self.controller, rollout, seed, placement.rank, device, greedy)
        return self.collector.start(position)

    def updates(self, stop: Callable[[], bool]) -> Iterator[dict[str, Any]]:
        """Yields each update's metrics, until the budget has no room for a batch or `stop` says so."""
        plan, placement, progress = self.plan, self.placement, self.progress
        budget, batch = plan.options.steps, plan.shape[0] * plan.shape[1]
        started = time.perf_counter() - progress.seconds
        while progress.steps + batch <= budget:
            room = (budget - progress.steps) // placement.processes
            acting = self.learner.rule.controller if self.environment.kind == "jax" else self.controller
            rollout, steps = self.collector.collect(acting, progress.updates, room, stop)
            steps, abandoned = placement.gather([steps, rollout is None]).sum(0).tolist()
            if abandoned:
                # Steps before a stop will be played again on resuming. Steps at the budget's end are spent.
                progress.steps += 0 if placement.gather([stop()]).any() else steps
                return
            collected = time.perf_counter()
            seed = np.int32(derive(plan.options.seed, Stream.UPDATES, progress.updates))
            rollout = rollout if self.environment.kind == "jax" else placement.put_rollout(rollout)
            self.sound = False
            self.collector.commit()
            self.learner, result = self._update(self.learner, rollout, seed, np.float32(progress.steps / budget))
            result = placement.get(result)
            if not result.finite:
                raise RunFailed(
                    f"update {progress.updates + 1} made the weights NaN or infinite; the policy before it is kept. "
                    "Lower the learning rate, or look for huge rewards or observations."
                )
            if plan.limits or progress.recent:
                self.candidates = candidates.consider(
                    self.candidates, self.controller, result.standing, progress.steps, budget
                )
            self.controller = placement.copy(self.learner.rule.controller)
            now = time.perf_counter()
            speed = steps / (now - started - progress.seconds)
            progress.updates, progress.steps, progress.seconds = (
                progress.updates + 1,
                progress.steps + steps,
                now - started,
            )
            progress.recent = metrics.recent_window(progress.recent, result.tally)
            self.sound = True
            mixes = plan.enforce is not None and plan.enforce.acts_on == "advantages"
            yield {
                "version": metrics.VERSION,
                "update": progress.updates,
                "steps": progress.steps,
                "seconds": round(progress.seconds, 4),
                "steps_per_second": round(speed, 1),
                "update_seconds": round(now - collected, 5),
                **metrics.figures(result.report, result.tally, progress.recent, result.standing, plan.limits, mixes),
            }

    def reached_target(self, line: dict[str, Any]) -> bool:
        """Only over enough episodes, and only inside the limits."""
        target = self.plan.options.target_return
        if target is None or sum(count for count, _ in self.progress.recent) < metrics.RECENT_EPISODES:
            return False
        if line["recent_return"] < target:
            return False
        standing = jax.jit(metrics.Standing.of)(self.placement.get(self.learner.objective))
        return bool((standing.violations <= 0).all())

    @property
    def batch(self) -> Batch:
        """This process's environments, for evaluation once training has ended."""
        if self._batch is None:
            self._batch = self.environment.open(min(self.plan.shape[1], _EVALUATION_COPIES))
        return self._batch

    def with_budget(self, learner: Learner) -> Learner:
        """A saved learner, aiming at the verdict that this run's budget pays for."""
        return eqx.tree_at(lambda x: x.objective.gauge.budget, learner, np.float32(self.plan.options.steps))

    def close(self) -> None:
        if self._batch:
            self._batch.close()
