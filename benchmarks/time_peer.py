"""The peers' side of the speed benchmark, run in their own venv: `python -m benchmarks.time_peer CASE SECONDS WAY`.

WAY is how environments are run (`dummy` or `subproc`) and PyTorch's threads, as in `dummy-1`.
"""

import sys

import gymnasium as gym

from benchmarks import tasks
from benchmarks.stopwatch import Stopwatch

_PPO = {"n_steps": 128, "n_epochs": 10, "batch_size": 64}
_LAYERS = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}}


class MaskedTaxi(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Taxi-v4"))

    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s).astype(bool)


def _model(case, vectorised):
    def cheetah():
        return gym.make("HalfCheetah-v5")

    if case == "sbx-ppo":
        from sbx import PPO

        return PPO("MlpPolicy", vectorised(cheetah), policy_kwargs=_LAYERS, **_PPO)
    if case == "sbx-sac":
        from sbx import SAC

        return SAC("MlpPolicy", cheetah())
    from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
    from stable_baselines3 import PPO

    if case == "sb3-ppo":
        return PPO("MlpPolicy", vectorised(cheetah), **_PPO)
    if case.endswith("-default"):
        algorithm, env = TRPO if "trpo" in case else PPO, "CartPole-v1" if "cartpole" in case else "HalfCheetah-v5"
        return algorithm("MlpPolicy", env)
    if case == "sb3-cartpole":
        return PPO("MlpPolicy", vectorised(lambda: gym.make("CartPole-v1")), n_steps=128, n_epochs=4, batch_size=512)
    if case == "sb3-trpo":
        return TRPO("MlpPolicy", vectorised(cheetah), n_steps=128, batch_size=128, n_critic_updates=10, cg_max_steps=15)
    if case == "sb3-masks":
        return MaskablePPO("MlpPolicy", vectorised(MaskedTaxi), **_PPO)
    layers = {**_LAYERS, "lstm_hidden_size": 64}
    return RecurrentPPO(
        "MlpLstmPolicy", vectorised(tasks.blind_cartpole), policy_kwargs=layers, **{**_PPO, "batch_size": 128}
    )


def baselines(case, seconds, way):
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    kind, threads = way.split("-")
    torch.set_num_threads(int(threads))
    watch = Stopwatch(seconds, warm=200 if case == "sbx-sac" else 1)

    class Timer(BaseCallback):
        enough = False

        def _on_rollout_start(self):
            if self.model.num_timesteps:
                self.enough = watch.mark(self.model.num_timesteps)

        def _on_step(self):
            return not self.enough

    model = _model(
        case, lambda make: DummyVecEnv([make] * 16) if kind == "dummy" else SubprocVecEnv([make] * 16, "fork")
    )
    model.learn(10**8, callback=Timer())
    watch.report()
    model.env.close()


def rejax_ppo(seconds):
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env="CartPole-v1",
        num_envs=16,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        normalize_observations=True,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    )
    # Twenty updates in each compiled call, as its own loop runs them between evaluations.
    advance = jax.jit(lambda state: jax.lax.fori_loop(0, 20, lambda _, s: algorithm.train_iteration(s), state))
    watch, steps, state = Stopwatch(seconds), 0, algorithm.init_state(jax.random.PRNGKey(0))
    while True:
        state, steps = jax.block_until_ready(advance(state)), steps + 20 * 16 * 128
        if watch.mark(steps):
            return watch.report()


if __name__ == "__main__":
    case, seconds, way = sys.argv[1], float(sys.argv[2]), sys.argv[3]
    rejax_ppo(seconds) if case == "rejax" else baselines(case, seconds, way)
