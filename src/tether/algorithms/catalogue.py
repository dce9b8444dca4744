"""The update rules by name. Flags, settings files and the reference page all find them here."""

from tether.algorithms.a2c import A2C
from tether.algorithms.actor_critic import ActorCritic
from tether.algorithms.npg import NPG
from tether.algorithms.ppo import PPO
from tether.algorithms.replay_trpo import ReplayTRPO
from tether.algorithms.rule import Rule
from tether.algorithms.trpo import TRPO

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (A2C, PPO, NPG, TRPO, ActorCritic, ReplayTRPO)}
