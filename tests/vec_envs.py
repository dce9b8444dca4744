"""Stand-ins for Stable-Baselines3's vector environments, with the behaviour of its version 2.9."""

import copy

import numpy as np


class DummyVecEnv:
    """Steps its environments in this process, and resets each in the step that ends its episode."""

    def __init__(self, envs):
        self.envs = envs
        self.num_envs = len(envs)
        self.reset_infos = [{} for _ in envs]
        self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space

    def seed(self, seed):
        self.seeds = range(seed, seed + self.num_envs)

    def reset(self):
        results = [env.reset(seed=seed) for env, seed in zip(self._members(), self.seeds, strict=True)]
        self.reset_infos = [info for _, info in results]
        return np.array([observation for observation, _ in results])

    def step(self, actions):
        rows = []
        for index, (env, action) in enumerate(zip(self._members(), actions, strict=True)):
            observation, reward, terminated, truncated, info = env.step(action)
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                # Neither the observation nor the info is copied before the reset.
                info["terminal_observation"] = observation
                observation, self.reset_infos[index] = env.reset()
            rows.append((observation, reward, terminated or truncated, info))
        observations, rewards, dones, infos = zip(*rows, strict=True)
        return np.array(observations), np.array(rewards), np.array(dones), copy.deepcopy(list(infos))

    def _members(self):
        return self.envs

    def env_method(self, name, *arguments):
        return [env.get_wrapper_attr(name)(*arguments) for env in self._members()]

    # Tether recognises a `VecEnv` by its having `step_wait` and `env_method`.
    step_wait = None


class SubprocVecEnv(DummyVecEnv):
    """Looks as if its environments were in other processes: it has `processes`, and no `envs`."""

    def __init__(self, envs):
        super().__init__(envs)
        self.processes = self.envs
        del self.envs

    def _members(self):
        return self.processes


class VecEnvWrapper:
    def __init__(self, venv):
        self.venv = venv
        self.num_envs = venv.num_envs
        self.observation_space = venv.observation_space
        self.action_space = venv.action_space

    def seed(self, seed):
        self.venv.seed(seed)

    def reset(self):
        return self.venv.reset()

    def step(self, actions):
        return self.venv.step(actions)

    step_wait = None
    env_method = None


class VecNormalize(VecEnvWrapper):
    """Normalises observations and rewards with the same fixed `statistics`."""

    def __init__(self, venv, statistics, training=False):
        super().__init__(venv)
        self.obs_rms = statistics
        self.ret_rms = statistics
        self.training = training
        self.norm_obs = True
        self.norm_reward = True

    def normalize_obs(self, observation):
        return np.clip((observation - self.obs_rms.mean) / np.sqrt(self.obs_rms.var), -10, 10).astype(np.float32)

    def reset(self):
        return self.normalize_obs(self.venv.reset())

    def step(self, actions):
        observation, rewards, dones, infos = self.venv.step(actions)
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = self.normalize_obs(infos[index]["terminal_observation"])
        return self.normalize_obs(observation), rewards / np.sqrt(self.ret_rms.var), dones, infos
