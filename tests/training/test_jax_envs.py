"""Training on environments that are written in JAX, whose rollouts are compiled."""

import jax
import numpy as np
import pytest
from bench import flat, quick, setting
from jax_toys import Walk

import tether

ALGORITHM = tether.TRPO(rollout=20, critic_epochs=2, max_kl=0.03, gae_lambda=0.95, damping=0.05)


@pytest.mark.parametrize("max_episode_steps", [None, 4])
def test_a_compiled_rollout_holds_true_transitions_and_costs(max_episode_steps):
    limits = [tether.Limit("cost", 5), tether.Limit("right", 5, "obs[0] > 0")]
    _, rollout = setting(Walk, ALGORITHM, limits=limits, max_episode_steps=max_episode_steps)
    episode_length = max_episode_steps or 10
    before = rollout.observation.parts[0]
    action = np.clip(rollout.action, -1, 1)
    np.testing.assert_allclose(rollout.next_observation.parts[0], before + 0.3 * action, atol=1e-6)
    np.testing.assert_allclose(rollout.rewards_and_costs[..., 1], np.abs(action).sum(-1), atol=1e-6)
    np.testing.assert_array_equal(rollout.rewards_and_costs[..., 2], before[..., 0] > 0)
    np.testing.assert_array_equal(rollout.episode_step[:, 0], np.arange(20) % episode_length + 1)
    np.testing.assert_array_equal(rollout.truncated, rollout.episode_step == episode_length)


@pytest.mark.slow
def test_a_run_learns_under_a_limit_resumes_exactly_and_exports(tmp_path, tether_command):
    options = {"limits": [tether.Limit("cost", 6)], "steps": 20_000, "envs": 16, "eval_episodes": None}
    whole = quick("jax_toys:Walk", ALGORITHM, **options)
    # Standing still has a return of -12.5, and the mean of the evaluation's episodes has a standard error of about 0.5.
    assert whole.evaluation.mean_return > -10.5
    assert whole.evaluation.verdicts["cost"].status == "likely"
    quick("jax_toys:Walk", ALGORITHM, out=tmp_path, callback=lambda report: report["update"] == 9, **options)
    np.testing.assert_array_equal(flat(tether.resume(tmp_path).policy.controller), flat(whole.policy.controller))
    assert tether_command("export", tmp_path, "--onnx", tmp_path / "walk.onnx")[0] == 0


def test_the_faults_of_a_jax_environment_are_named():
    with pytest.raises(tether.TetherError, match="environment 0, step 3: the reward is NaN"):
        quick(Walk(np.nan))
    with pytest.raises(tether.TetherError, match="gave only: cost"):
        quick(Walk, limits=[tether.Limit("heat", 1)])


def test_a_gpu_that_is_not_there_is_refused():
    if jax.default_backend() == "gpu":
        pytest.skip("this machine has a GPU")
    with pytest.raises(tether.TetherError, match="cuda"):
        quick(Walk, device="gpu")
