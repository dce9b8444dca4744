"""A study is ordinary runs, is refused before it starts or else carried through, and claims no more than they show."""

import functools
import io
import json
import os
import signal
import subprocess
import sys
import time
import tomllib
import types
from concurrent.futures import Future
from pathlib import Path

import controllers
import gymnasium as gym
import numpy as np
import optax
import pytest
import toys
from bench import SMALL, flat, quick

import tether
from tether.envs.workers.child_process import packed, unpacked
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Costs, judge
from tether.storage.identity import described
from tether.studies import best_run, design, price, study
from tether.studies.space import Space

BANDIT, RULE = f"{toys.__file__}:Bandit", tether.A2C(rollout=16, optimiser="adam")
BRIEF = {"steps": 256, "envs": 4, "workers": 0, "network": SMALL, "eval_episodes": 30, "progress": False}
FLAGS = "--algo", "a2c", "--optimiser", "adam", "--rollout", 16, "--hidden", 8, "--envs", 4, "--eval-episodes", 30


class Here:
    """An executor that does each job at once in this process, which spares the tests their start-up."""

    def __init__(self):
        self.jobs = []

    def submit(self, _, sent):
        future, job = Future(), unpacked(io.BytesIO(sent))
        self.jobs.append(job)
        future.set_result(job())
        return future


def test_a_sweep_is_the_runs_that_train_would_make_and_a_crash_costs_one(tmp_path):
    class Fragile(toys.Drift):
        def __init__(self, scale):
            super().__init__(scale=scale)
            self.steps = 0

        def step(self, action):
            self.steps += 1
            if self.scale == 3 and self.steps == 50 and os.getpid() != parent:
                os.kill(os.getpid(), 9)
            return super().step(action)

    parent, lines = os.getpid(), []
    with pytest.warns(UserWarning, match="died"):
        vary = {"env_args.scale": [3, 2, 1]}
        found = tether.sweep(Fragile, RULE, vary=vary, seeds=[5], out=tmp_path, callback=lines.append, **BRIEF)
    assert list(found.failures) == ["1-scale=3-seed5"] and [x.folder.name[:9] for x in found.runs] == [
        "2-scale=2",
        "3-scale=1",
    ]
    own, alone = found.runs[1], quick(toys.Drift, RULE, seed=5, eval_episodes=30)
    np.testing.assert_allclose(flat(own.policy.controller), flat(alone.policy.controller), atol=1e-6)
    np.testing.assert_array_equal(own.evaluation.lengths, alone.evaluation.lengths)
    assert [line["update"] for line in lines if line["run"] == own.folder.name] == [1, 2, 3, 4]
    assert found.best.policy.evidence.mean_return == found.best.evaluation.mean_return != own.evaluation.mean_return
    assert tether.load(own.folder).evidence == found.best.policy.evidence
    assert found.best.folder == own.folder and not set(found.best.evaluation.returns) & set(own.evaluation.returns)


@pytest.mark.slow
def test_a_study_keeps_its_runs_and_its_second_verdict_and_refuses_another(tmp_path):
    def swept(executor, **changes):
        given = {"vary": {"limits.cost": [0.3, 0.9]}, "seeds": 1, "out": tmp_path, **BRIEF, **changes}
        return tether.sweep(BANDIT, RULE, executor=executor, **given)

    first, again, more = swept(Here()), swept(idle := Here()), swept(busy := Here(), seeds=2)
    assert not idle.jobs and str(again) == str(first) and len(more.runs) == 4
    assert [job.run.name for job in busy.jobs[:2]] == ["1-cost=0.3-seed1", "2-cost=0.9-seed1"]
    assert "Tightening cost from 0.9 to 0.3" in (tmp_path / "study.html").read_text()
    for change, message in ({"steps": 512}, "its steps is 256"), ({"vary": {"limits.cost": [1]}}, "its vary"):
        with pytest.raises(tether.TetherError, match=f"holds another study: {message}"):
            swept(Here(), **change)
    stored = json.loads((tmp_path / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(stored | {"version": 3}))
    with pytest.raises(tether.TetherError, match="format version 3"):
        swept(Here())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sweep --vary gama=0.9,0.99", "no setting 'gama'. Did you mean gamma"),
        ("sweep --vary gamma=0.9,1.5", "with gamma=1.5: gamma must be"),
        ("sweep --vary gamma=0.9,.90", "the same run"),
        ("sweep --vary gamma=0,9,0,99", "ambiguous"),
        ("sweep --vary limits.cots=1,2", "Did you mean cost"),
        ("sweep --vary env_args.lenght=1,2", "lenght"),
        ("sweep --vary memory=8,16 --vary algo=ppo,sac", "sac"),
        ("sweep --vary seed=1,2", "Give seeds"),
        ("sweep --seeds 0", "seeds must be"),
        ("sweep --seeds 9000 --vary gamma=0.5,0.9", "the most is 10,000"),
        ("sweep --eval-episodes 0", "cannot be 0"),
        ("sweep --executor ray", "--executor takes"),
        ("tune --vary limits.cost=1,2", "use sweep"),
        ("tune --vary clipp=0.1,0.2", "Did you mean clip"),
        ("tune --trials 1", "trials must be"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message, tether_command, tmp_path):
    status, _, error = tether_command(*words.split(), "--env", BANDIT, "--out", tmp_path / "study")
    assert status == 2 and message in error and not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("had", "value", "becomes"),
    [
        ({"at_least": 0.9, "per": "step"}, 0.8, {"at_least": 0.8, "per": "step"}),
        ({"chance": 0.01, "cost": "x"}, "0.05", {"chance": 0.05, "cost": "x"}),
        ({"at_most": 25, "chance": 0.05}, 30, {"at_most": 30, "chance": 0.05}),
        ({"at_least": 0.9}, "<=0.5", {"at_most": 0.5}),
        ({"at_most": 25, "cost": "x"}, "1%", {"chance": 0.01, "cost": "x"}),
    ],
)
def test_a_varied_limit_keeps_its_kind(had, value, becomes):
    assert design.changed({"limits": {"x": had}}, {"limits.x": value})["limits"]["x"] == becomes


def plant_class(mass):
    names = {"Drift": toys.Drift, "MASS": mass, "__name__": "notebook"}
    exec("class Plant(Drift):\n    def step(self, action):\n        return Drift.step(self, action / MASS)", names)
    return names["Plant"]


@pytest.mark.parametrize(
    "make",
    [
        np.int64,
        np.float32,
        plant_class,
        lambda x: Path(str(x)),
        lambda x: optax.adam(x / 10),
        lambda x: functools.partial(toys.Drift, scale=x),
        lambda x: lambda obs, action, info: obs[0] > x,
        lambda x: gym.make("Pendulum-v1", g=x),
        lambda x: types.SimpleNamespace(gains=np.full(3, x)),
    ],
)
def test_an_object_is_known_by_what_it_holds(make):
    assert described(make(1)) == described(make(1)) != described(make(2))


def test_an_edited_plant_is_another_study_and_a_scripts_own_id_reaches_its_runs(tmp_path):
    (plant := tmp_path / "plant.py").write_text("from toys import Drift")
    before = study.identified("sweep", {"env": f"{plant}:Drift"}, {})
    plant.write_text("from toys import Drift  # edited")
    assert study.identified("sweep", {"env": f"{plant}:Drift"}, {}).subject != before.subject
    gym.register("toys/Heavy-v0", "gymnasium.envs.classic_control:PendulumEnv", kwargs={"g": 15.0})
    sent = packed(None)
    del gym.registry["toys/Heavy-v0"]
    unpacked(io.BytesIO(sent))
    assert gym.spec("toys/Heavy-v0").kwargs == {"g": 15.0}


def test_a_robot_that_would_lose_its_changes_on_the_way_is_refused():
    pytest.importorskip("mujoco")
    design.checked({"env": (robot := gym.make("InvertedPendulum-v5")), "algo": "ppo"}, [{}])
    robot.unwrapped.model.body_mass[:] *= 3
    with pytest.raises(tether.TetherError, match="changed after it was made"):
        design.checked({"env": robot, "algo": "ppo"}, [{}])


def evaluated(earned, cost=0.0):
    sums = np.full(400, cost)
    verdicts = {"fuel": judge(Costs(tether.Limit("fuel", at_most=10), sums, np.ones(400)))}
    return Evaluation(np.array([earned], float), np.ones(1), {}, verdicts, False, 0, 1)


def test_the_price_of_a_limit_is_shown_for_each_seed_and_claimed_only_with_enough():
    def priced(seeds):
        points = [
            price.Point(
                {"limits.fuel": x},
                {"fuel": tether.Limit("fuel", at_most=x)},
                {seed: evaluated(y, 20 * (y == 33)) for seed, y in enumerate(returns[x][:seeds])},
            )
            for x in (80, 60, 100)
        ]
        return price.priced("limits.fuel", points)

    returns = {100: [50, 52, 51, 50, 52, 51], 80: [49, 53, 50, 49, 53, 50], 60: [30, 33, 0, 31, 32, 30]}
    (chart,), (free, dear) = priced(6)
    assert "100 to 80" in free and "do not show that it costs anything" in free
    assert "80 to 60 cost a median of 20 over 6 seeds (96.8% interval 18 to 50)" in dear and "seed 2: 50;" in dear
    assert "1 of 6 runs are not shown to keep" in dear
    assert chart.curves[0].y.tolist() == [51, 50, 30.5]
    assert sorted(y for curve in chart.curves[1:] for y in curve.y) == sorted(np.ravel(list(returns.values())))
    assert "interval" not in str(priced(5)[1])


def test_no_return_puts_a_run_outside_its_limits_ahead_of_one_inside():
    runs = [evaluated(1000, 50), evaluated(-5), evaluated(900, 11), evaluated(3)]
    assert [x.mean_return for x in sorted(runs, key=best_run.standing)] == [3, -5, 900, 1000]


@pytest.mark.slow
def test_tune_finds_a_rate_that_learns_and_proves_it_on_fresh_seeds(tmp_path, tether_command):
    rule, given = tether.A2C(rollout=16, optimiser="adam", learning_rate=1e-6), BRIEF | {"sample": True, "steps": 1024}
    found = tether.tune(
        BANDIT, rule, vary={"learning_rate": [0.1]}, trials=5, seeds=5, out=tmp_path, executor=Here(), **given
    )
    seeds = [(run.folder.name, tomllib.loads((run.folder / "config.toml").read_text())["seed"]) for run in found.runs]
    assert seeds[:3] == [("trial001", 0), ("trial002", 0), ("defaults-seed1", 1)] and len(seeds) == 12
    assert (
        found.findings[0].startswith("The tuned settings beat the defaults on most seeds")
        and found.best.evaluation.mean_return > 0.9
    )
    assert tether_command("train", "--config", tmp_path / "best.toml", "--out", tmp_path / "again")[0] == 0
    assert tomllib.loads((tmp_path / "again/config.toml").read_text())["learning_rate"] == 0.1


@pytest.mark.slow
def test_where_nothing_beats_the_defaults_tune_says_so(tmp_path):
    vary = {"gamma": [0.5, 0.7], "entropy_weight": [0.01]}
    found = tether.tune(toys.Counter, RULE, vary=vary, trials=3, seeds=2, out=tmp_path, executor=Here(), **BRIEF)
    assert (
        found.findings[0].startswith("Nothing beat the defaults")
        and "gamma" not in (tmp_path / "best.toml").read_text()
    )


def test_a_search_tries_every_value_and_then_closes_in_on_the_best():
    (plan,) = design.checked(table := {"env": BANDIT, "algo": "ppo"}, [{}])
    space, tried, found = Space(plan, table, {}), [], []
    goal = space.defaults | {"gamma": len(space.values["gamma"]) - 1, "epochs": 0}
    for _ in range(30):
        tried.append(places := space.next(tried, found, 30, seed=0))
        found.append(
            (
                0,
                sum(abs(places[name] - goal[name]) * (1 + 3 * (goal[name] != x)) for name, x in space.defaults.items()),
            )
        )
    assert tried[0] == space.defaults and sorted(found[16:])[7] < sorted(found[:16])[8]
    assert all({x[name] for x in tried[:16]} == set(range(len(values))) for name, values in space.values.items())


@pytest.mark.slow
def test_poor_trials_stop_early(tmp_path):
    rule = tether.A2C(rollout=16, optimiser="adam", learning_rate=0.05)
    vary = {"learning_rate": [1e-9, 1e-8, 1e-7, 1e-6, 0.02, 0.03, 0.04, 0.06, 0.07, 0.08]}
    given = BRIEF | {"steps": 16_000, "sample": True}
    tether.tune(BANDIT, rule, vary=vary, trials=11, seeds=2, out=tmp_path, **given)
    trials = json.loads((tmp_path / "study.json").read_text())["trials"]
    steps = [json.loads((tmp_path / f"trial{n:03d}/summary.json").read_text())["steps"] for n in range(1, 12)]
    assert len({trial["places"]["learning_rate"] for trial in trials}) == 11
    assert any(trial["pruned"] and made < 16_000 for trial, made in zip(trials, steps, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("way", [signal.SIGINT, signal.SIGKILL])
def test_a_study_that_is_cut_short_carries_on(way, tmp_path):
    words = "sweep", f"{toys.__file__}:Drift", *FLAGS, "--steps", 20_000, "--seeds", 2, "--checkpoint-seconds", 0.2
    command = [sys.executable, "-m", "tether", *map(str, words), "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while not list(tmp_path.glob("seed0/checkpoints/*.safetensors")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(way)
        assert process.communicate()[1].startswith("2 runs (2 seeds), 40,000 steps in all")
    assert process.returncode == (130 if way == signal.SIGINT else -9)
    before = (tmp_path / "seed0/metrics.jsonl").read_text().splitlines()
    subprocess.run(command, check=True, capture_output=True)
    after = (tmp_path / "seed0/metrics.jsonl").read_text().splitlines()
    assert after[0] == before[0] and len(before) < len(after) == 20_000 // 64


@pytest.mark.slow
def test_the_command_reaches_a_dask_cluster(tether_command, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        words = "sweep", BANDIT, *FLAGS, "--steps", 256, "--seeds", 2, "--out", tmp_path
        status, output, _ = tether_command(*words, "--executor", f"dask:{cluster.scheduler_address}")
        assert status == 0 and "over 2 seeds" in output and cluster.scheduler.n_tasks == 3


@pytest.mark.slow
def test_the_command_reaches_slurm_through_submitit(tether_command, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    programs = {
        "sbatch": f'cat "$1" >> {tmp_path}/jobs; SLURM_JOB_ID=$$ bash "$1" &>/dev/null & echo Submitted batch job $$',
        "srun": 'while [[ $1 != /*python* ]]; do shift; done; exec "$@"',
        "sacct": "",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    words = "sweep", BANDIT, *FLAGS, "--steps", 256, "--seeds", 1, "--out", tmp_path / "study"
    status, output, _ = tether_command(*words, "--executor", "slurm", "--slurm", "partition=short")
    assert status == 0 and "over 1 seed" in output and (tmp_path / "jobs").read_text().count("--partition=short") == 2


def test_a_controller_is_judged_over_a_grid_and_shown_where_a_limit_stops_being_met(tether_command, tmp_path):
    # Each episode costs its length times the cost of a step.
    words = "eval", "--controller", f"{controllers.__file__}:idle", "--env", "toys:Counter", "--limit", "cost=13"
    status, output, _ = tether_command(
        *words, "--vary", "length=6,2,4", "--vary", "cost=1,3", "--out", tmp_path / "a.html"
    )
    assert status == 3 and "cost, along length with cost=3: likely from 2 to 4; violated at 6." in output
    assert "with cost=1: likely from 2 to 6." in output and "18 violated" in (tmp_path / "a.html").read_text()
    status, _, error = tether_command(*words, "--vary", "lenght=2,4", "--out", tmp_path / "b.html")
    assert status == 2 and "lenght" in error and "judging" not in error
