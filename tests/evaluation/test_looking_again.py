"""Asking for more episodes continues one test, and no two policies share their episodes."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from jax_toys import Walk
from toys import Bandit, Drift

import tether
from tether import Limit
from tether.storage.evidence import migrated_verdict

SAMPLES = Path(__file__).parent.parent / "storage/samples"


class Lottery(Bandit):
    """One step, whose cost is uniform and does not depend on the action."""

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, {"cost": self.np_random.random(), "trip": 0}


NEVER = Limit("trip", 0)
NEAR_THE_MEAN = Limit("cost", 0.52, worst_case=1)


@pytest.fixture(scope="module")
def policy():
    return quick(Drift).policy


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize(
    "env",
    [Drift, lambda: gym.vector.VectorWrapper(SyncVectorEnv([Drift] * 3, autoreset_mode=AutoresetMode.SAME_STEP)), Walk],
    ids=["plain", "vector", "jax"],
)
def test_more_episodes_begin_with_the_same_ones(policy, env, sample):
    few = tether.evaluate(policy, env, episodes=7, sample=sample).returns
    more = tether.evaluate(policy, env, episodes=20, sample=sample).returns
    np.testing.assert_allclose(more[:7], few, rtol=1e-5)
    assert len(set(more)) == 20


def test_playing_on_gives_the_same_episodes_as_asking_for_them_at_once_on_any_number_of_environments():
    played_on = tether.evaluate(lambda _: 0, Lottery, limits=[Limit("cost", 0.56, worst_case=1)]).costs["cost"]
    at_once = tether.evaluate(lambda _: 0, Lottery, limits=[NEAR_THE_MEAN], episodes=len(played_on), envs=3).costs[
        "cost"
    ]
    assert len(played_on) > 50
    assert np.array_equal(played_on, at_once)


def test_no_more_episodes_are_advised_where_asking_again_would_be_a_second_test():
    class Unseeded(Lottery):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    def limits_with_advice(env):
        limits = [NEVER, Limit("cost", 2, worst_case=99)]
        verdicts = tether.evaluate(lambda _: 0, env, limits=limits, episodes=9).verdicts
        return [name for name, verdict in verdicts.items() if verdict.more_episodes]

    assert limits_with_advice(Lottery) == ["trip", "cost"]
    assert limits_with_advice(Unseeded) == ["trip"]


def test_a_vector_that_takes_its_cases_from_a_list_plays_them_all():
    class Shifts(Bandit):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)

        def step(self, action):
            return self.observation_space.low, float(self.resets % 2), True, False, {}

    assert set(tether.evaluate(lambda _: 0, SyncVectorEnv([Shifts]), episodes=20).returns) == {0, 1}


def test_resume_and_evaluate_continue_the_runs_test_and_a_new_policy_starts_a_stricter_one(tmp_path):
    limits = [NEVER, NEAR_THE_MEAN]
    first = quick(Lottery, limits=limits, out=tmp_path, eval_episodes=100).evaluation
    assert first.verdicts["trip"].more_episodes == 199
    assert "ask for 299 in all" in first.verdicts["trip"].message

    more = tether.resume(tmp_path, env=Lottery, eval_episodes=299)
    assert more.evaluation.verdicts["trip"].status == "met"
    # Two of the episodes are played again, for the report.
    assert more.evaluation_steps == 199 + 2
    np.testing.assert_array_equal(more.evaluation.costs["cost"][:100], first.costs["cost"])
    again = tether.evaluate(tether.load(tmp_path), Lottery, limits=limits, episodes=299)
    np.testing.assert_array_equal(again.costs["cost"], more.evaluation.costs["cost"])

    for episodes in (5, 0):
        kept = tether.resume(tmp_path, env=Lottery, eval_episodes=episodes).policy
        assert kept.verdicts == tether.load(tmp_path).verdicts == more.policy.verdicts
    assert json.loads((tmp_path / "ledger.json").read_text())["looks"] == 1

    retrained = quick(Lottery, limits=limits, steps=320, eval_episodes=100).evaluation
    assert not set(retrained.costs["cost"]) & set(first.costs["cost"])
    extended = tether.resume(tmp_path, env=Lottery, steps=640, eval_episodes=299)
    assert extended.policy.digest() != more.policy.digest()
    # The first verdict left 0.04% of the risk, and 0.99 ** 848 is the first power under half of that.
    assert extended.evaluation.verdicts["trip"].more_episodes == 848 - 299


def test_a_worst_case_may_be_stated_after_training_and_an_edited_limit_is_evaluated_afresh(tmp_path, tether_command):
    quick("toys:Counter", limits=[Limit("cost", 25, "cost")], out=tmp_path, eval_episodes=None)

    def status_after(*flags):
        tether_command("resume", tmp_path, *flags)
        return tether.load(tmp_path).verdicts["cost"].status

    assert status_after() == "likely"
    assert status_after("--worst-case", "cost=50") == "met"
    assert status_after() == "met"
    assert status_after("--worst-case", "cost=5000", "--eval-episodes", 5) == "likely"
    settings = tmp_path / "config.toml"
    settings.write_text(settings.read_text().replace("at_most = 25.0", "at_most = 15.0"))
    assert status_after() == "violated"


def test_a_met_is_kept_where_its_episodes_were_not_stored(tmp_path):
    met = quick(Lottery, limits=[NEVER], out=tmp_path, eval_episodes=299).policy.verdicts
    (tmp_path / "verdict.safetensors").unlink()
    tether.resume(tmp_path, env=Lottery, eval_episodes=5)
    assert met["trip"].status == "met"
    assert tether.load(tmp_path).verdicts == met


def test_damaged_episodes_are_named(tmp_path):
    quick(Lottery, limits=[NEVER], out=tmp_path, eval_episodes=5)
    file = tmp_path / "verdict.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(tether.TetherError, match=r"verdict\.safetensors is damaged"):
        tether.resume(tmp_path, env=Lottery)


def test_a_met_of_the_last_release_stays_only_where_it_was_a_proof(tmp_path):
    run = shutil.copytree(SAMPLES / "policy-2", tmp_path / "run")
    stored = json.loads((run / "summary.json").read_text())["evaluation"]["verdicts"]
    assert [verdict["status"] for verdict in stored.values()] == ["met"] * 3
    opened = tether.load(run).verdicts
    assert {name: verdict.status for name, verdict in opened.items()} == {
        "never": "met",
        "chance": "met",
        "mean": "likely",
    }
    assert all(opened[name].upper == verdict["upper"] for name, verdict in stored.items())
    assert migrated_verdict(stored["mean"])["status"] == "likely"
    resumed = tether.resume(run, eval_episodes=5).policy.verdicts
    assert resumed["never"] == opened["never"]
    assert resumed["chance"].status == "met"
    assert resumed["mean"].episodes == opened["mean"].episodes


def test_evaluating_a_run_again_keeps_to_its_share_of_the_risk(tmp_path):
    run = quick(Lottery, limits=[NEVER], out=tmp_path / "run", eval_episodes=320)
    assert run.evaluation.verdicts["trip"].status == "met"
    second = tether.resume(tmp_path / "run", env=Lottery, steps=4 * run.steps)
    assert second.policy.digest() != run.policy.digest()
    # The second policy may take 0.02% of the risk, and 0.99 ** 848 is the first power under that.
    for policy_or_path in (second.policy, tmp_path / "run"):
        verdict = tether.evaluate(policy_or_path, Lottery, episodes=320).verdicts["trip"]
        assert (verdict.status, verdict.more_episodes) == ("undecided", 848 - 320)
