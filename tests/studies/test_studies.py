"""A study is made of ordinary runs, refuses a mistake before it starts, and claims no more than its runs show."""

import functools
import io
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import tomllib
import types
from pathlib import Path

import controllers
import gymnasium as gym
import numpy as np
import optax
import pytest
import toys
from bench import SMALL, flat, quick
from in_process import InProcessExecutor

import tether
from tether.envs.workers.child_process import pack_job, unpack_job
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Costs, verdict_for
from tether.storage.identity import described
from tether.studies import best_run, design, limit_price, preflight, study
from tether.studies.space import Space

BANDIT = f"{toys.__file__}:Bandit"
ALGORITHM = tether.A2C(rollout=16, optimiser="adam")
SHORT_RUN = {"steps": 256, "envs": 4, "workers": 0, "network": SMALL, "eval_episodes": 30, "progress": False}
FLAGS = shlex.split("--algo a2c --optimiser adam --rollout 16 --hidden 8 --envs 4 --workers 0 --eval-episodes 30")


def test_a_sweep_makes_the_runs_that_train_would_and_a_crash_loses_only_one(tmp_path):
    parent_pid = os.getpid()

    class CrashesAtScale3(toys.Drift):
        def __init__(self, scale):
            super().__init__(scale=scale)
            self.steps = 0

        def step(self, action):
            self.steps += 1
            if self.scale == 3 and self.steps == 50 and os.getpid() != parent_pid:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step(action)

    lines = []
    vary = {"env_args.scale": [3, 2, 1]}
    with pytest.warns(UserWarning, match="died"):
        result = tether.sweep(
            CrashesAtScale3, ALGORITHM, vary=vary, seeds=[5], out=tmp_path, callback=lines.append, **SHORT_RUN
        )
    assert list(result.failures) == ["1-scale=3-seed5"]
    assert [run.folder.name for run in result.runs] == ["2-scale=2-seed5", "3-scale=1-seed5"]

    in_sweep = result.runs[1]
    alone = quick(toys.Drift, ALGORITHM, seed=5, eval_episodes=30)
    np.testing.assert_allclose(flat(in_sweep.policy.controller), flat(alone.policy.controller), atol=1e-6)
    np.testing.assert_array_equal(in_sweep.evaluation.lengths, alone.evaluation.lengths)
    assert [line["update"] for line in lines if line["run"] == in_sweep.folder.name] == [1, 2, 3, 4]

    best = result.best
    assert best.folder == in_sweep.folder
    assert best.policy.evidence.mean_return == best.evaluation.mean_return != in_sweep.evaluation.mean_return
    assert tether.load(in_sweep.folder).evidence == best.policy.evidence
    assert set(best.evaluation.returns).isdisjoint(in_sweep.evaluation.returns)


@pytest.mark.slow
def test_a_study_keeps_its_runs_and_its_second_verdict_and_refuses_another_study(tmp_path):
    def run_sweep(executor, **changes):
        options = {"vary": {"limits.cost": [0.3, 0.9]}, "seeds": 1, "out": tmp_path, **SHORT_RUN, **changes}
        return tether.sweep(BANDIT, ALGORITHM, executor=executor, **options)

    first = run_sweep(InProcessExecutor())

    executor = InProcessExecutor()
    repeated = run_sweep(executor)
    assert not executor.jobs
    assert str(repeated) == str(first)

    extended = run_sweep(executor, seeds=2)
    assert len(extended.runs) == 4
    assert [job.folder.name for job in executor.jobs[:2]] == ["1-cost=0.3-seed1", "2-cost=0.9-seed1"]
    assert "Tightening cost from 0.9 to 0.3" in (tmp_path / "study.html").read_text()

    with pytest.raises(tether.TetherError, match="holds another study: its steps is 256"):
        run_sweep(InProcessExecutor(), steps=512)
    with pytest.raises(tether.TetherError, match="holds another study: its vary"):
        run_sweep(InProcessExecutor(), vary={"limits.cost": [1]})
    stored = json.loads((tmp_path / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(stored | {"version": 3}))
    with pytest.raises(tether.TetherError, match="format version 3"):
        run_sweep(InProcessExecutor())


@pytest.mark.parametrize(
    ("arguments", "message"),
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
def test_a_mistake_is_refused_before_anything_is_written(arguments, message, tether_command, tmp_path):
    status, _, error = tether_command(*arguments.split(), "--env", BANDIT, "--out", tmp_path / "study")
    assert status == 2
    assert message in error
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ({"at_least": 0.9, "per": "step"}, 0.8, {"at_least": 0.8, "per": "step"}),
        ({"chance": 0.01, "cost": "x"}, "0.05", {"chance": 0.05, "cost": "x"}),
        ({"at_most": 25, "chance": 0.05}, 30, {"at_most": 30, "chance": 0.05}),
        ({"at_least": 0.9}, "<=0.5", {"at_most": 0.5}),
        ({"at_most": 25, "cost": "x"}, "1%", {"chance": 0.01, "cost": "x"}),
    ],
)
def test_a_varied_limit_keeps_its_kind(before, value, after):
    assert design.with_changes({"limits": {"x": before}}, {"limits.x": value})["limits"]["x"] == after


def plant_class(mass):
    """A class that has no source file, as in a notebook, and that reads a global variable."""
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


def test_an_edited_plant_makes_another_study(tmp_path):
    plant = tmp_path / "plant.py"
    plant.write_text("from toys import Drift")
    before = study.new_study_file("sweep", {"env": f"{plant}:Drift"}, {})
    plant.write_text("from toys import Drift  # edited")
    assert study.new_study_file("sweep", {"env": f"{plant}:Drift"}, {}).subject != before.subject


def test_an_id_that_a_script_registers_reaches_the_processes_of_its_runs():
    gym.register("toys/Heavy-v0", "gymnasium.envs.classic_control:PendulumEnv", kwargs={"g": 15.0})
    sent = pack_job(None)
    del gym.registry["toys/Heavy-v0"]
    unpack_job(io.BytesIO(sent))
    assert gym.spec("toys/Heavy-v0").kwargs == {"g": 15.0}


def test_an_environment_that_would_lose_its_changes_when_pickled_is_refused():
    pytest.importorskip("mujoco")
    robot = gym.make("InvertedPendulum-v5")
    preflight.resolve_plans({"env": robot, "algo": "ppo"}, [{}])
    robot.unwrapped.model.body_mass[:] *= 3
    with pytest.raises(tether.TetherError, match="changed after it was made"):
        preflight.resolve_plans({"env": robot, "algo": "ppo"}, [{}])


def evaluation_with(mean_return, cost=0.0):
    """An evaluation under a limit of 10 on fuel, in which every episode has this cost."""
    sums = np.full(400, cost)
    verdicts = {"fuel": verdict_for(Costs(tether.Limit("fuel", at_most=10), sums, np.ones(400)))}
    return Evaluation(np.array([mean_return], float), np.ones(1), {}, verdicts, False, 0, 1)


def test_the_price_of_a_limit_is_shown_for_each_seed_and_claimed_only_with_enough_seeds():
    returns_by_limit = {80: [49, 53, 50, 49, 53, 50], 60: [30, 33, 0, 31, 32, 30], 100: [50, 52, 51, 50, 52, 51]}

    def price_with(seed_count):
        variants = []
        for bound, returns in returns_by_limit.items():
            # The one run with a return of 33 breaks its limit.
            evaluations = {
                seed: evaluation_with(mean_return, cost=20 if mean_return == 33 else 0)
                for seed, mean_return in enumerate(returns[:seed_count])
            }
            limits = {"fuel": tether.Limit("fuel", at_most=bound)}
            variants.append(limit_price.VariantResult({"limits.fuel": bound}, limits, evaluations))
        return limit_price.chart_and_findings("limits.fuel", variants)

    (chart,), (free, costly) = price_with(seed_count=6)
    assert "100 to 80" in free
    assert "do not show that it costs anything" in free
    assert "80 to 60 cost a median of 20 over 6 seeds (96.8% interval 18 to 50)" in costly
    assert "seed 2: 50;" in costly
    assert "1 of 6 runs are not shown to keep" in costly
    medians, *dots = chart.curves
    assert medians.y.tolist() == [51, 50, 30.5]
    assert sorted(y for curve in dots for y in curve.y) == sorted(np.ravel(list(returns_by_limit.values())))

    _, findings = price_with(seed_count=5)
    assert "interval" not in str(findings)


def test_a_run_within_its_limits_ranks_above_any_run_outside_them():
    evaluations = [
        evaluation_with(1000, cost=50),
        evaluation_with(-5),
        evaluation_with(900, cost=11),
        evaluation_with(3),
    ]
    ranked = sorted(evaluations, key=best_run.rank_of)
    assert [evaluation.mean_return for evaluation in ranked] == [3, -5, 900, 1000]


@pytest.mark.slow
def test_tune_finds_a_rate_that_learns_and_proves_it_on_fresh_seeds(tmp_path, tether_command):
    algorithm = tether.A2C(rollout=16, optimiser="adam", learning_rate=1e-6)
    options = SHORT_RUN | {"sample": True, "steps": 1024}
    result = tether.tune(
        BANDIT,
        algorithm,
        vary={"learning_rate": [0.1]},
        trials=5,
        seeds=5,
        out=tmp_path,
        executor=InProcessExecutor(),
        **options,
    )
    seeds = [(run.folder.name, tomllib.loads((run.folder / "config.toml").read_text())["seed"]) for run in result.runs]
    assert seeds[:3] == [("trial001", 0), ("trial002", 0), ("defaults-seed1", 1)]
    assert len(seeds) == 12
    assert result.findings[0].startswith("The tuned settings beat the defaults on most seeds")
    assert result.best.evaluation.mean_return > 0.9
    assert tether_command("train", "--config", tmp_path / "best.toml", "--out", tmp_path / "again")[0] == 0
    assert tomllib.loads((tmp_path / "again/config.toml").read_text())["learning_rate"] == 0.1


@pytest.mark.slow
def test_where_nothing_beats_the_defaults_tune_says_so(tmp_path):
    vary = {"gamma": [0.5, 0.7], "entropy_weight": [0.01]}
    result = tether.tune(
        toys.Counter, ALGORITHM, vary=vary, trials=3, seeds=2, out=tmp_path, executor=InProcessExecutor(), **SHORT_RUN
    )
    assert result.findings[0].startswith("Nothing beat the defaults")
    assert "gamma" not in (tmp_path / "best.toml").read_text()


def test_a_search_tries_every_value_and_then_closes_in_on_the_best():
    table = {"env": BANDIT, "algo": "ppo"}
    (plan,) = preflight.resolve_plans(table, [{}])
    space = Space(plan, table, {})
    goal = space.defaults | {"gamma": len(space.values["gamma"]) - 1, "epochs": 0}
    # The settings whose best values are not their defaults matter most.
    weights = {name: 1 if goal[name] == default else 4 for name, default in space.defaults.items()}

    tried = []
    ranks = []
    for _ in range(30):
        point = space.next_point(tried, ranks, 30, seed=0)
        distance = sum(weight * abs(point[name] - goal[name]) for name, weight in weights.items())
        tried.append(point)
        ranks.append(best_run.Rank(best_run.Tier.WITHIN_LIMITS, distance))

    assert tried[0] == space.defaults
    for name, values in space.values.items():
        assert {point[name] for point in tried[:16]} == set(range(len(values)))
    # The median of the later trials is better than that of the defaults and the screening trials.
    assert sorted(ranks[16:])[7] < sorted(ranks[:16])[8]


@pytest.mark.slow
def test_poor_trials_stop_early(tmp_path):
    algorithm = tether.A2C(rollout=16, optimiser="adam", learning_rate=0.05)
    vary = {"learning_rate": [1e-9, 1e-8, 1e-7, 1e-6, 0.02, 0.03, 0.04, 0.06, 0.07, 0.08]}
    options = SHORT_RUN | {"steps": 16_000, "sample": True}
    tether.tune(BANDIT, algorithm, vary=vary, trials=11, seeds=2, out=tmp_path, **options)
    trials = json.loads((tmp_path / "study.json").read_text())["trials"]
    steps = [json.loads((tmp_path / f"trial{n:03d}/summary.json").read_text())["steps"] for n in range(1, 12)]
    assert len({trial["places"]["learning_rate"] for trial in trials}) == 11
    assert any(trial["pruned"] and steps_made < 16_000 for trial, steps_made in zip(trials, steps, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_a_study_that_is_cut_short_can_be_continued(stop_signal, tmp_path):
    arguments = "sweep", f"{toys.__file__}:Drift", *FLAGS, "--steps", 20_000, "--seeds", 2, "--checkpoint-seconds", 0.2
    command = [sys.executable, "-m", "tether", *map(str, arguments), "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while not list(tmp_path.glob("seed0/checkpoints/*.safetensors")) and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop_signal)
        assert process.communicate()[1].startswith("2 runs (2 seeds), 40,000 steps in all")
    assert process.returncode == (130 if stop_signal == signal.SIGINT else -9)
    before = (tmp_path / "seed0/metrics.jsonl").read_text().splitlines()
    subprocess.run(command, check=True, capture_output=True)
    after = (tmp_path / "seed0/metrics.jsonl").read_text().splitlines()
    assert after[0] == before[0]
    assert len(before) < len(after) == 20_000 // 64


@pytest.mark.slow
def test_the_command_reaches_a_dask_cluster(tether_command, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        arguments = "sweep", BANDIT, *FLAGS, "--steps", 256, "--seeds", 2, "--out", tmp_path
        status, output, _ = tether_command(*arguments, "--executor", f"dask:{cluster.scheduler_address}")
        assert status == 0
        assert "over 2 seeds" in output
        assert cluster.scheduler.n_tasks == 3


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
    arguments = "sweep", BANDIT, *FLAGS, "--steps", 256, "--seeds", 1, "--out", tmp_path / "study"
    status, output, _ = tether_command(*arguments, "--executor", "slurm", "--slurm", "partition=short")
    assert status == 0
    assert "over 1 seed" in output
    assert (tmp_path / "jobs").read_text().count("--partition=short") == 2


def test_a_controller_is_evaluated_over_a_grid_and_shown_where_a_limit_stops_being_met(tether_command, tmp_path):
    # Each episode costs its length times the cost of a step.
    arguments = "eval", "--controller", f"{controllers.__file__}:idle", "--env", "toys:Counter", "--limit", "cost=13"
    status, output, _ = tether_command(
        *arguments, "--vary", "length=6,2,4", "--vary", "cost=1,3", "--out", tmp_path / "a.html"
    )
    assert status == 3
    assert "cost, along length with cost=3: likely from 2 to 4; violated at 6." in output
    assert "with cost=1: likely from 2 to 6." in output
    assert "18 violated" in (tmp_path / "a.html").read_text()
    status, _, error = tether_command(*arguments, "--vary", "lenght=2,4", "--out", tmp_path / "b.html")
    assert status == 2
    assert "lenght" in error
    assert "evaluating" not in error
