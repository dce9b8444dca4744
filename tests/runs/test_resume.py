"""A resumed run ends exactly as an unbroken one would, and says so when it cannot."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import optax
import pytest
import safetensors.numpy
import toys
from bench import flat, quick
from toys import Drift

import tether
from tether.storage import checkpoint, config, folder, metrics_log

DRIFT = f"{toys.__file__}:Drift"
LIMIT = [tether.Limit("cost", 8)]
SMALL_REPLAY = {"rollout": 16, "critic_hidden": [8], "critic_steps": 2, "critic_batch": 16, "actor_batch": 16}


def final_state(run):
    return safetensors.numpy.load_file(checkpoint.path_of(run, checkpoint.saved_updates(run, 0)[0], 0))


def assert_same_run(first, second):
    def metrics_without_times(run):
        return [{name: value for name, value in line.items() if "second" not in name} for line in metrics_log.read(run)]

    def comparable_state(run):
        return {name: array for name, array in final_state(run).items() if name != "position.actions"}

    np.testing.assert_equal(comparable_state(first), comparable_state(second))
    assert metrics_without_times(first) == metrics_without_times(second)
    assert (first / "policy.safetensors").read_bytes() == (second / "policy.safetensors").read_bytes()


def stop_at(update):
    return lambda report: report["update"] == update


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (tether.PPO(rollout=16, epochs=2), {"limits": LIMIT, "network": tether.Network(hidden=(4,), memory=3)}),
        (tether.ActorCritic(learning_starts=0, buffer_size=128, **SMALL_REPLAY), {}),
    ],
    ids=["memory and a limit", "target network and buffer"],
)
def test_a_run_that_is_resumed_halfway_equals_an_unbroken_one(algorithm, options, tmp_path):
    quick(DRIFT, algorithm, out=tmp_path / "whole", **options)
    quick(DRIFT, algorithm, out=tmp_path / "broken", callback=stop_at(2), **options)
    run = tether.resume(tmp_path / "broken", workers=1)
    assert [line["update"] for line in run.metrics] == [1, 2, 3, 4]
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


FLAGS_BY_ALGORITHM = {
    "ppo": "--epochs 2",
    "trpo": "--critic-epochs 1 --limit cost=8",
    "replay-trpo": "--critic-hidden 8 --critic-steps 2 --actor-batch 16 --buffer-size 2k --random-steps 64",
}


def start_command(*arguments):
    return subprocess.Popen([sys.executable, "-m", "tether", *map(str, arguments)], stdout=subprocess.DEVNULL)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, "the run ended first"
        time.sleep(0.0002)


def updates_in(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


@pytest.mark.parametrize("algo", FLAGS_BY_ALGORITHM)
@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(algo, tmp_path, tether_command):
    rng = random.Random(algo)
    run = tmp_path / "killed"
    flags = f"--algo {algo} --steps 9600 --envs 4 --rollout 16 --hidden 8 --eval-episodes 8".split()
    flags += FLAGS_BY_ALGORITHM[algo].split()
    assert tether_command("train", DRIFT, *flags, "--out", tmp_path / "whole")[0] == 0
    process = start_command("train", DRIFT, *flags, "--out", run, "--checkpoint-seconds", 0.03)
    for during_a_save in (False, True):
        goal = updates_in(run) + rng.randrange(5, 30)
        wait_until(lambda goal=goal: updates_in(run) >= goal, process)
        if during_a_save:
            wait_until(lambda: any((run / "checkpoints").glob(".*")), process)
        else:
            time.sleep(rng.random() * 0.02)
        process.kill()
        process.wait()
        process = None if during_a_save else start_command("resume", run)
    status, _, progress = tether_command("resume", run)
    assert status == 0
    assert f"importing {toys.__file__}" in progress
    assert_same_run(tmp_path / "whole", run)
    assert not list((run / "checkpoints").glob(".*"))


@pytest.mark.slow
def test_sigterm_saves_a_checkpoint_and_a_second_writer_is_refused(tmp_path):
    process = start_command(
        "train", DRIFT, "--algo", "a2c", "--optimiser", "adam", "--out", tmp_path, "--steps", "1B", "--workers", 1
    )
    wait_until(lambda: updates_in(tmp_path) > 2, process)
    with pytest.raises(tether.TetherError, match="another process is writing"):
        tether.resume(tmp_path)
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert checkpoint.saved_updates(tmp_path, 0) == [updates_in(tmp_path)]
    assert folder.read_summary(tmp_path)["stopped"] == "interrupted"


def test_a_finished_run_is_extended(tmp_path):
    quick(DRIFT, out=tmp_path)
    assert [line["steps"] for line in tether.resume(tmp_path, steps=384).metrics] == list(range(64, 385, 64))
    assert tether.resume(tmp_path).steps == 384
    with pytest.raises(tether.TetherError, match="384 steps already"):
        tether.resume(tmp_path, steps=128)


@pytest.mark.parametrize(
    "options", [{"env": DRIFT, "env_args": {"seeded": False}}, {"env": "CartPole-v1", "simulator": "envpool"}]
)
def test_episodes_that_cannot_be_replayed_start_afresh_and_say_so(options, tmp_path):
    quick(out=tmp_path, callback=stop_at(2), **options)
    with pytest.warns(UserWarning, match="start afresh"):
        assert tether.resume(tmp_path).steps == 256


def test_a_run_that_reached_its_target_has_nothing_left_to_do(tmp_path):
    steps = quick(DRIFT, out=tmp_path, steps=6400, target_return=-1000).steps
    assert tether.resume(tmp_path).steps == steps < 6400


def test_python_objects_must_be_passed_again(tmp_path):
    limits = [tether.Limit("x", 1, lambda obs, action, info: obs[0])]
    algorithm = tether.A2C(rollout=16, optimiser=optax.sgd(0.1))
    quick(Drift, algorithm, limits=limits, out=tmp_path, callback=stop_at(1))
    with pytest.raises(tether.TetherError, match=r"Python objects.*env, optimiser, limits\.x\.cost"):
        tether.resume(tmp_path)
    assert tether.resume(tmp_path, env=Drift, algorithm=algorithm, limits=limits).steps == 256


def truncate(data):
    return data[:-9]


def flip_one_bit(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


@pytest.mark.parametrize("damage", [truncate, flip_one_bit])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tmp_path):
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    quick(DRIFT, out=whole)
    quick(DRIFT, out=broken, checkpoint_seconds=0, callback=stop_at(3))
    newest = checkpoint.path_of(broken, 3, 0)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged.*at update 2"):
        tether.resume(broken)
    assert_same_run(whole, broken)
    for path in (broken / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(tether.TetherError, match="none to fall back on"):
        tether.resume(broken)


def test_a_save_that_fails_halfway_is_a_clear_error_and_the_checkpoint_before_still_loads(tmp_path, monkeypatch):
    quick(DRIFT, out=tmp_path / "whole")
    quick(DRIFT, out=tmp_path / "broken", callback=stop_at(2))

    def full_disk(arrays, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(tether.TetherError, match="No space left"):
        patch.setattr(safetensors.numpy, "save_file", full_disk)
        tether.resume(tmp_path / "broken")
    tether.resume(tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_a_new_run_starts_from_a_saved_policy_under_new_limits(tmp_path):
    first = quick(DRIFT, out=tmp_path, network=tether.Network(hidden=(5,), activation="relu"))
    frozen = tether.A2C(rollout=16, learning_rate=0, optimiser="adam")
    second = quick(DRIFT, frozen, start_from=tmp_path, network=None, limits=LIMIT, seed=1, sample=True)
    actors = [run.policy.controller.actor for run in (first, second)]
    np.testing.assert_array_equal(*(flat((actor.torso, actor.head)) for actor in actors))
    assert second.policy.controller.normaliser.moments[0].total >= 256
    with pytest.raises(tether.TetherError, match="does not fit"):
        quick("CartPole-v1", start_from=first.policy, network=None)


def test_every_metric_reaches_tensorboard(tmp_path):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    line = quick(DRIFT, tether.TRPO(rollout=16, critic_epochs=1), out=tmp_path).metrics[-1]
    data = next(tmp_path.glob("events.*")).read_bytes()
    events = []
    # Each record is a length of 8 bytes, a checksum of 4, the event, and another checksum of 4.
    while data:
        size = int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    reference = RecordWriter(str(tmp_path / "reference"))
    for event in events:
        reference.write(event.SerializeToString())
    reference.close()
    assert (tmp_path / "reference").read_bytes() == next(tmp_path.glob("events.*")).read_bytes()
    written = {value.tag: value.simple_value for value in events[-1].summary.value}
    assert [event.step for event in events[1:]] == [64, 128, 192, 256]
    assert written["kl"] == line["kl"]
    assert {tag.split("/")[0] for tag in written} == set(line) - {"version", "update", "steps"}
    assert json.loads((tmp_path / "summary.json").read_text())["updates"] == 4


def test_arguments_survive_and_settings_cannot_change_on_resuming(tmp_path):
    arguments = {"length": 3, "ending": ("a", None), "cost": np.ones(1)}
    quick("toys:Counter", env_args=arguments, out=tmp_path, callback=stop_at(1), max_episode_steps=4)
    with pytest.raises(tether.TetherError, match="gamma cannot change"):
        tether.resume(tmp_path, algorithm=tether.PPO(gamma=0.5))
    tether.resume(tmp_path, env_args={"cost": 1})
    assert config.to_plan(config.read(tmp_path / "config.toml")).env_args == {**arguments, "cost": 1}


@pytest.mark.slow
def test_resuming_a_finished_run_never_trades_its_checked_policy_for_an_unchecked_one(tmp_path):
    first = quick(DRIFT, limits=LIMIT, out=tmp_path, eval_episodes=5)
    before = [(tmp_path / name).read_bytes() for name in ("policy.safetensors", "summary.json")]
    tether.resume(tmp_path, eval_episodes=0)
    assert [(tmp_path / name).read_bytes() for name in ("policy.safetensors", "summary.json")] == before
    assert len(tether.resume(tmp_path, steps=320).metrics) == 5
    assert len(first.metrics) == 4
