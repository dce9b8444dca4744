"""Where a run's weights come from: fresh, a saved policy, or its own newest checkpoint."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from tether import settings
from tether.envs.describe import require_match
from tether.errors import TetherError
from tether.networks.network import Network
from tether.networks.policy import Policy
from tether.runs.observer import Observer
from tether.storage import checkpoint, folder, policy_file, trees
from tether.training.loop import Learner, Trainer
from tether.training.plan import Plan

# The network's settings that shape an actor.
_SHAPING = ("hidden", "activation", "memory", "normalise_observations", "critic_only", "encoder")


def _starting_policy(plan: Plan) -> Policy:
    given = plan.start_from
    return given if isinstance(given, Policy) else policy_file.load(given, encoder=plan.network.encoder)


def with_starting_network(plan: Plan) -> Plan:
    """A run that starts from a policy takes that policy's shape, and its kind of rule, unless told otherwise."""
    if plan.start_from is None:
        return plan
    policy = _starting_policy(plan)
    plan = plan.with_rule(replay=policy.controller.squashed) if plan.rule_is_open else plan
    shape = {name: getattr(policy.network, name) for name in _SHAPING}
    for name in _SHAPING[:-1]:
        if getattr(plan.network, name) not in (shape[name], settings.fields(Network)[name].default):
            raise TetherError(f"the policy to start from has {name} = {shape[name]}. Leave {name} out.")
    given = (
        plan.start_from if isinstance(plan.start_from, Policy) else str(Path(plan.start_from).expanduser().absolute())
    )
    return dataclasses.replace(plan, network=dataclasses.replace(plan.network, **shape), start_from=given)


def first_learner(trainer: Trainer) -> Learner:
    """Fresh, or with the actor and normaliser of the policy that the run starts from."""
    learner, environment = trainer.fresh, trainer.environment
    if trainer.plan.start_from is None:
        return learner
    policy, fresh = _starting_policy(trainer.plan), learner.rule.controller
    require_match(dataclasses.replace(policy.spaces, masked=False), environment.spaces, environment.name)
    if policy.controller.squashed != fresh.squashed:
        raise TetherError(
            "ReplayTRPO squashes continuous actions and the other rules clip them, "
            "so neither can start from the other's policy. Use a rule of the same kind."
        )
    controller = trees.filled(dataclasses.replace(fresh, epsilon=None), trees.named(policy.controller))
    controller = dataclasses.replace(jax.tree.map(np.array, controller), epsilon=fresh.epsilon)
    return learner._replace(rule=learner.rule._replace(controller=controller))


def newest_checkpoint(trainer: Trainer, run: Path, observer: Observer) -> checkpoint.Saved | None:
    """The newest that every process can read. None if the run was cut short before its first."""
    gather, damage = trainer.placement.gather, []
    updates = checkpoint.saved_updates(run, trainer.placement.rank)
    while (update := int(gather(updates[:1] or [-1]).min())) >= 0:
        saved = None
        try:
            saved = checkpoint.load(checkpoint.path_of(run, update, trainer.placement.rank), trainer.fresh)
        except checkpoint.Damaged as error:
            damage.append(str(error))
        if gather([saved is not None]).all():
            if damage:
                observer.notice(f"{'; '.join(damage)}. Going on from the checkpoint before, at update {update}.")
            return saved
        updates = [older for older in updates if older < update]
    summary = folder.read_summary(run)
    if gather([len(damage)]).any() or (summary and summary["stopped"] not in ("failed", "interrupted")):
        raise TetherError(
            f"{'; '.join(damage) or f'{run} has lost its checkpoints'}, and there is none to fall back on. "
            f"A new run can start from its policy: --start-from {run}"
        )
    return None
