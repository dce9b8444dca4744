"""The update rules by name. Flags, settings files and the reference page all find them here."""

from tether.algorithms.rule import Rule
from tether.algorithms.rules.a2c import A2C
from tether.algorithms.rules.actor_critic import ActorCritic
from tether.algorithms.rules.npg import NPG
from tether.algorithms.rules.ppo import PPO
from tether.algorithms.rules.replay_trpo import ReplayTRPO
from tether.algorithms.rules.sac import SAC
from tether.algorithms.rules.trpo import TRPO

RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (A2C, PPO, NPG, TRPO, ActorCritic, ReplayTRPO, SAC)}
