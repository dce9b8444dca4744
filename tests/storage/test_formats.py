"""Stored files open as they were written, and a file that cannot be used is refused with its reason.

`samples/` holds a run in each released format. It is never rewritten, because later releases must open it as it is.
"""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from bench import flat, quick
from toys import Drift

import tether
from tether.storage import config

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAMPLES / "version-1/first", tmp_path / "run")


def edit_description(path, change):
    with safetensors.safe_open(path, "numpy") as opened:
        arrays = opened.get_tensors()
        metadata = opened.metadata()
    description = json.loads(metadata["tether"])
    change(description)
    safetensors.numpy.save_file(arrays, path, {**metadata, "tether": json.dumps(description)})


def test_the_sample_run_opens_whole(run, tether_command):
    arrays = safetensors.numpy.load_file(run / "policy.safetensors")
    scaled = (np.ones(3) - arrays["normaliser.moments.0.mean"]) / np.sqrt(arrays["normaliser.moments.0.variance"])
    hidden = np.tanh(scaled @ arrays["actor.torso.stack.layers.0.weight"] + arrays["actor.torso.stack.layers.0.bias"])
    by_hand = 2 * np.clip(hidden @ arrays["actor.head.weight"] + arrays["actor.head.bias"], -1, 1)
    np.testing.assert_allclose(tether.load(run).act(np.ones(3), sample=False), by_hand, atol=1e-5)
    assert tether_command("report", run)[0] == 0
    assert [line["update"] for line in tether.resume(run, steps=160).metrics] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("config.toml", "resume"),
        ("metrics.jsonl", "resume"),
        ("summary.json", "report"),
        ("policy.safetensors", "eval"),
        ("checkpoints/*", "resume"),
    ],
)
def test_a_newer_format_is_refused_by_name(run, name, command, tether_command):
    path = sorted(run.glob(name))[-1]
    if path.suffix == ".safetensors":
        edit_description(path, lambda description: description.update(version=9))
    else:
        path.write_text(path.read_text().replace("version = 1", "version = 9").replace('"version": 1', '"version": 9'))
    status, _, error = tether_command(command, run)
    assert status == 2
    assert f"{path.name} is in format version 9" in error


@pytest.mark.parametrize("kept_bytes", [0, 7, 200, -1])
def test_a_truncated_policy_file_is_a_clear_error(run, kept_bytes):
    path = run / "policy.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(tether.TetherError, match="cut short"):
        tether.load(run)


@pytest.mark.parametrize(
    "change",
    [
        lambda description: description["network"].update(hidden=[10**9]),
        lambda description: description["network"].update(hidden=[8192] * 16),
        lambda description: description["network"].update(activation="os.system"),
        lambda description: description["observation"][0].update(shape=[10**6, 10**6]),
        lambda description: description["action"][0].update(kind="choice", high=[1e12]),
        lambda description: description["action"][0].update(dtype="object"),
        lambda description: description.pop("masked"),
    ],
)
def test_a_policy_file_that_claims_something_absurd_is_refused(run, change):
    edit_description(run / "policy.safetensors", change)
    with pytest.raises(tether.TetherError, match=r"hidden must be|activation must be|damaged"):
        tether.load(run)


@pytest.mark.slow
def test_a_policy_acts_the_same_in_a_new_process_that_lacks_its_environment(tmp_path):
    policy = quick(Drift, env_args={"offset": 1000.0}, out=tmp_path).policy
    before = flat(policy.controller)
    tether.evaluate(policy, Drift, episodes=2)
    np.testing.assert_array_equal(flat(policy.controller), before)
    script = "import tether; print(tether.load('.').act([1000.5, 999]).tolist())"
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stdout
    assert json.loads(printed) == policy.act([1000.5, 999]).tolist()
    assert json.loads(printed) == pickle.loads(pickle.dumps(policy)).act([1000.5, 999]).tolist()


def test_a_runs_own_settings_file_gives_the_same_run(run, tmp_path, tether_command):
    for name in ("first", "second"):
        assert tether_command("train", "--config", run / "config.toml", "--out", tmp_path / name)[0] == 0
        run = tmp_path / name
    for name in ("config.toml", "policy.safetensors"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


SETTINGS = """\
env = "CartPole-v1"
algo = "trpo"
steps = 1000000
max_kl = 0.02
hidden = [32, 32]
[limits]
cost = 25
"""


@pytest.mark.parametrize(
    "saved",
    [
        SETTINGS.replace("\n", "\r\n"),
        "\ufeff" + SETTINGS,
        *(SETTINGS.replace("1000000", steps) for steps in ("1e6", '"1M"', '"1,000,000"', "1_000_000", '"1000k"')),
        SETTINGS.replace("trpo", "TRPO"),
        SETTINGS.replace("max_kl", "max-kl"),
        SETTINGS.replace("[32, 32]", '"32,32"'),
        SETTINGS.replace("= 25", '= "25"').replace("0.02", '"0.02"'),
    ],
)
def test_a_settings_file_as_people_save_it_gives_the_same_plan(saved, tmp_path):
    (tmp_path / "run.toml").write_bytes(saved.encode())
    plan = config.to_plan(config.read(tmp_path / "run.toml"))
    assert plan.algorithm == tether.TRPO(max_kl=0.02)
    assert plan.options.steps == 10**6
    assert plan.network.hidden == (32, 32)
    assert plan.limits == (tether.Limit("cost", 25),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SETTINGS.replace("max_kl", "maxkl").encode(), "'maxkl'. Did you mean max_kl"),
        (SETTINGS.replace("1000000", "1M").encode(), "line 3"),
        (SETTINGS.replace("1000000", '"1e999999"').encode(), "steps must be"),
        (SETTINGS.replace("32, 32", "1000000000").encode(), "at most 8,192"),
        (SETTINGS.replace("algo = ", "algo =\xa0").encode(), r"line 2.*algo =\\xa0"),
        (SETTINGS.replace("= 25", '= "nan"').encode(), "finite number"),
        (SETTINGS.encode("utf-16"), "not UTF-8"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * 2_000_000, "larger than"),
    ],
    ids=range(9),
)
def test_a_bad_settings_file_names_its_fault(content, message, tmp_path):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(tether.TetherError, match=message):
        config.to_plan(config.read(tmp_path / "run.toml"))
