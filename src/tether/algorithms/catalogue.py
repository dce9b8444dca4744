"""The algorithms by name. Flags, settings files and the reference page all find them here."""

from tether.algorithms.a2c import A2C
from tether.algorithms.actor_critic import ActorCritic
from tether.algorithms.cma_es import CMAES
from tether.algorithms.contract import Algorithm
from tether.algorithms.model_gradient import ModelGradient
from tether.algorithms.npg import NPG
from tether.algorithms.ppo import PPO
from tether.algorithms.replay_trpo import ReplayTRPO
from tether.algorithms.sac import SAC
from tether.algorithms.trpo import TRPO

ALGORITHMS: dict[str, type[Algorithm]] = {
    algorithm.name: algorithm for algorithm in (A2C, PPO, NPG, TRPO, ActorCritic, ReplayTRPO, SAC, CMAES, ModelGradient)
}
