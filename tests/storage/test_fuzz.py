"""Whatever a stored file has become, its reader gives the right result or a TetherError."""

import copy
import json
import math
import random
import shutil
import tomllib
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tomli_w
from bench import flat, quick
from gymnasium import spaces
from toys import Anything

import tether
from tether.report import charts
from tether.report.comparison import Comparison
from tether.report.single import report
from tether.runs import session
from tether.storage import checkpoint, metrics_log

SAMPLES = Path(__file__).parent / "samples"
TRIALS = 40
ODD = [None, True, -1, 0, 0.5, 7, 10**8, 10**30, 10**400, 1e308, math.nan, math.inf, "", "x", "\ud800", "\0", [], {}]
ODD += [[[]], [None], [-1], [10**8], ["x"], [math.nan], {"x": 1}, {"python_literal": "("}]
SEEN = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (5, 5), "uint8")]))
ACTIONS = spaces.Dict(x=spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf])), y=spaces.Discrete(3))


def mutated(tree, rng):
    """With one entry, anywhere in it, removed or replaced."""
    tree, places = copy.deepcopy(tree), []

    def visit(node):
        keys = list(node) if isinstance(node, dict) else range(min(len(node), 4)) if isinstance(node, list) else ()
        for key in keys:
            places.append((node, key))
            visit(node[key])

    visit(tree)
    node, key = rng.choice(places)
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(ODD)
    return tree


def scarred(data, rng, within=None):
    at = rng.randrange(within or len(data))
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    return rng.choice([flipped, flipped, flipped, data[:at], data[:at] + data[at + rng.randrange(1, 40) :]])


def attempt(function, *arguments, **named):
    try:
        return function(*arguments, **named)
    except tether.TetherError:
        return None


def opened(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensors(), json.loads(file.metadata()["tether"])


def unsealed(path, arrays, description):
    """With no checksum to give the change away."""
    description = {name: value for name, value in description.items() if name != "checksum"}
    safetensors.numpy.save_file(arrays, path, {"tether": json.dumps(description)})
    return path


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    run = quick(lambda: Anything(SEEN, ACTIONS), steps=64, out=tmp_path_factory.mktemp("policy"))
    return run.folder / "policy.safetensors"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    options = {"limits": [tether.Limit("cost", 8)], "eval_episodes": 4, "env_args": {"scale": 2.0}}
    return quick("toys:Drift", out=tmp_path_factory.mktemp("whole"), **options).folder


def test_a_policys_metadata_is_strict_json(policy):
    with safetensors.safe_open(policy, "numpy") as file:
        description = json.loads(file.metadata()["tether"], parse_constant=pytest.fail)
    assert description["action"][0]["high"] == [1, "Infinity"]
    assert tether.load(policy).spaces.actions.leaves[0].high == (1, math.inf)
    description["action"][0]["high"][1] = math.inf
    older = unsealed(policy.with_name("older"), opened(policy)[0], description)
    assert tether.load(older).spaces == tether.load(policy).spaces


def test_a_scarred_policy_is_the_same_or_refused(policy, tmp_path):
    rng, data, right = random.Random(0), policy.read_bytes(), tether.load(policy)
    for trial in range(200):
        (tmp_path / "p").write_bytes(scarred(data, rng, int.from_bytes(data[:8], "little") * (trial % 2)))
        if found := attempt(tether.load, tmp_path / "p"):
            assert found.spaces == right.spaces and np.array_equal(flat(found.controller), flat(right.controller))


def test_a_policy_that_says_anything_acts_in_numbers_or_is_refused(policy, tmp_path):
    rng, (arrays, description), right = random.Random(0), opened(policy), tether.load(policy)
    SEEN.seed(0)
    for _ in range(300):
        found = attempt(tether.load, unsealed(tmp_path / "p", arrays, mutated(description, rng)))
        if found and found.spaces != right.spaces and (action := attempt(found.act, SEEN.sample())):
            assert all(np.isfinite(part).all() for part in action.values())


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda a, d: d["action"][0].update(low=[math.nan, 0]), "NaN or reversed"),
        (lambda a, d: d["action"][0].update(low=[2, 0]), "NaN or reversed"),
        (lambda a, d: d["action"][0].update(low=[], high=[]), "number of bounds"),
        (lambda a, d: d["action"][1].update(path=["x"]), "each other's places"),
        (lambda a, d: d["observation"][2].update(high=[0]), "not an image"),
        (lambda a, d: a["normaliser.moments.0.variance"].fill(-1), "variance is negative"),
        (lambda a, d: a["normaliser.spans.1.low"].fill(9), "span of .* is reversed"),
        (lambda a, d: d["observation"][0].update(shape=[10**8]), "claims observations"),
        (lambda a, d: d["observation"][1].update(high=[10**8 - 1]), "weight is"),
        (lambda a, d: d["observation"][2].update(shape=[100, 100, 100, 100]), "claims observations"),
        (lambda a, d: d["action"][1].update(high=[10**8 - 1]), "claims .* outputs"),
    ],
)
def test_an_impossible_policy_is_refused_by_name_and_cheaply(change, why, policy, tmp_path):
    change(*(content := opened(policy)))
    path = unsealed(tmp_path / "p", *content)
    tracemalloc.start()
    try:
        with pytest.raises(tether.TetherError, match=why):
            tether.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


class Resumed(BaseException):
    """Carries the state from which a run would go on."""


@pytest.fixture
def resumed(monkeypatch):
    """Resumes as far as the first update, without compiling it."""

    def stop(self, state, *_, **__):
        raise Resumed(state)

    def resume(run):
        with warnings.catch_warnings(action="ignore"):
            try:
                return attempt(tether.resume, run)
            except Resumed as reached:
                return reached.args[0]

    monkeypatch.setattr(session, "compile_step", lambda *_, **__: None)
    monkeypatch.setattr(session._Session, "run", stop)
    return resume


@pytest.mark.parametrize("sample", [None, "version-2/replay-trpo-pid"])
def test_a_scarred_checkpoint_is_the_same_or_refused(sample, whole, resumed, tmp_path):
    run, rng = shutil.copytree(SAMPLES / sample if sample else whole, tmp_path / "run"), random.Random(0)
    path, right = checkpoint.path_of(run, checkpoint.saved_updates(run, 0)[0], 0), resumed(run)
    data = path.read_bytes()
    for trial in range(TRIALS):
        path.write_bytes(scarred(data, rng, int.from_bytes(data[:8], "little") * (trial % 4 > 0)))
        if found := resumed(run):
            np.testing.assert_array_equal(flat(found.learner), flat(right.learner))
            np.testing.assert_equal({**found.position, "actions": 0}, {**right.position, "actions": 0})
            assert found.progress == right.progress


def changed(path, rng):
    data = path.read_bytes()
    if rng.random() < 0.25:
        return scarred(data, rng)
    if path.suffix == ".toml":
        try:
            return tomli_w.dumps(mutated(tomllib.loads(data.decode()), rng)).encode()
        except (TypeError, ValueError):
            return changed(path, rng)
    if path.suffix == ".json":
        return json.dumps(mutated(json.loads(data), rng)).encode()
    return "".join(json.dumps(x) + "\n" for x in mutated(list(map(json.loads, data.splitlines())), rng)).encode()


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "summary.json", "ledger.json"])
@pytest.mark.slow
def test_a_runs_other_files_raise_nothing_raw(name, whole, resumed, tmp_path, monkeypatch):
    def image(chart, large=False):
        assert all(not (abs(curve.y) > 1e200).any() for curve in chart.curves)

    def compare():
        comparison = Comparison.of([whole, run])
        json.dumps(comparison.as_json(), allow_nan=False)
        str(comparison).encode()
        comparison.write(tmp_path / "both.html")

    monkeypatch.setattr(charts, "image", image)
    rng, run = random.Random(name), tmp_path / "run"
    for _ in range(TRIALS):
        shutil.copytree(whole, run, dirs_exist_ok=True)
        (run / name).write_bytes(changed(whole / name, rng))
        if name != "ledger.json":
            attempt(report, run)
            attempt(compare)
        resumed(run)


@pytest.mark.parametrize(
    ("damage", "missing"),
    [
        (lambda lines: [lines[0], lines[1][:50]], "updates 2 to 4 "),
        (lambda lines: [lines[0], *lines[2:]], "update 2 "),
        (lambda lines: [*lines[:3], lines[3].strip()], "update 4 "),
        (lambda lines: [], "updates 1 to 4 "),
    ],
)
def test_a_gap_in_the_metrics_is_named_on_resuming_and_in_the_report(damage, missing, whole, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "image", lambda chart, large=False: "")
    charts.image.__name__ = "image"
    path = shutil.copytree(whole, tmp_path / "run") / metrics_log.NAME
    path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.warns(UserWarning, match=f"metrics of {missing}are missing"):
        assert tether.resume(path.parent, steps=320, eval_episodes=0).metrics[-1]["update"] == 5
    assert f"no line for {missing.strip()}," in report(path.parent).read_text(encoding="utf-8")


def test_a_doubled_line_of_metrics_is_named(whole, tmp_path):
    path = shutil.copytree(whole, tmp_path / "run") / metrics_log.NAME
    path.write_text(path.read_text() * 2)
    with pytest.raises(tether.TetherError, match=r"line 5 .*update 1 cannot follow update 4"):
        tether.resume(path.parent)
