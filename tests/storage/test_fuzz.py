"""However a stored file is damaged, its reader gives the right result or raises a TetherError."""

import contextlib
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
from tether.storage import checkpoint, config, metrics_log
from tether.training.setup import set_up
from tether.training.state import first_state

SAMPLES = Path(__file__).parent / "samples"
TRIALS = 40
ODD_VALUES = [
    *(None, True, -1, 0, 0.5, 7, 10**8, 10**30, 10**400, 1e308, math.nan, math.inf),
    *("", "x", "\ud800", "\0"),
    *([], {}, [[]], [None], [-1], [10**8], ["x"], [math.nan], {"x": 1}, {"python_literal": "("}),
]
OBSERVATIONS = spaces.Dict(
    a=spaces.Box(-1, 1, (2,)), b=spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 255, (5, 5), "uint8")])
)
ACTIONS = spaces.Dict(x=spaces.Box(np.float32([-1, 0]), np.float32([1, np.inf])), y=spaces.Discrete(3))


def entries_of(node):
    """Yield (container, key) for each entry at any depth. Of a list, only the first four entries are taken."""
    if isinstance(node, dict):
        keys = list(node)
    elif isinstance(node, list):
        keys = range(min(len(node), 4))
    else:
        return
    for key in keys:
        yield node, key
        yield from entries_of(node[key])


def with_one_entry_changed(tree, rng):
    """Return a copy of the nested dicts and lists, with one entry removed or replaced by an odd value."""
    tree = copy.deepcopy(tree)
    container, key = rng.choice(list(entries_of(tree)))
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = rng.choice(ODD_VALUES)
    return tree


def with_bytes_damaged(data, rng, in_header=False):
    """Flip one bit, cut off the end, or remove a few bytes. `in_header` is for safetensors files."""
    end = int.from_bytes(data[:8], "little") if in_header else len(data)
    at = rng.randrange(end)
    flipped = data[:at] + bytes([data[at] ^ (1 << rng.randrange(8))]) + data[at + 1 :]
    truncated = data[:at]
    with_gap = data[:at] + data[at + rng.randrange(1, 40) :]
    return rng.choice([flipped, flipped, flipped, truncated, with_gap])


def unless_refused(function, *arguments):
    """Return the function's result, or None if it raises a TetherError. Any other error fails the test."""
    try:
        return function(*arguments)
    except tether.TetherError:
        return None


def read_policy_file(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensors(), json.loads(file.metadata()["tether"])


def write_without_checksum(path, arrays, description):
    """Without a checksum, only the reader's other checks can notice a change."""
    description = {name: value for name, value in description.items() if name != "checksum"}
    safetensors.numpy.save_file(arrays, path, {"tether": json.dumps(description)})
    return path


@pytest.fixture(scope="module")
def policy_path(tmp_path_factory):
    run = quick(lambda: Anything(OBSERVATIONS, ACTIONS), steps=64, out=tmp_path_factory.mktemp("policy"))
    return run.folder / "policy.safetensors"


@pytest.fixture(scope="module")
def intact_run(tmp_path_factory):
    options = {"limits": [tether.Limit("cost", 8)], "eval_episodes": 4, "env_args": {"scale": 2.0}}
    return quick("toys:Drift", out=tmp_path_factory.mktemp("intact"), **options).folder


def test_a_policys_metadata_is_strict_json(policy_path):
    with safetensors.safe_open(policy_path, "numpy") as file:
        arrays = file.get_tensors()
        description = json.loads(file.metadata()["tether"], parse_constant=pytest.fail)
    assert description["action"][0]["high"] == [1, "Infinity"]
    assert tether.load(policy_path).spaces.actions.leaves[0].high == (1, math.inf)

    # An earlier release wrote the bare word Infinity, which is not JSON.
    description["action"][0]["high"][1] = math.inf
    older = write_without_checksum(policy_path.with_name("older"), arrays, description)
    assert tether.load(older).spaces == tether.load(policy_path).spaces


def test_a_damaged_policy_is_the_same_or_refused(policy_path, tmp_path):
    rng = random.Random(0)
    data = policy_path.read_bytes()
    intact = tether.load(policy_path)
    for trial in range(200):
        (tmp_path / "damaged").write_bytes(with_bytes_damaged(data, rng, in_header=trial % 2 == 1))
        loaded = unless_refused(tether.load, tmp_path / "damaged")
        if loaded:
            assert loaded.spaces == intact.spaces
            np.testing.assert_array_equal(flat(loaded.controller), flat(intact.controller))


def test_a_policy_with_any_description_gives_finite_actions_or_is_refused(policy_path, tmp_path):
    rng = random.Random(0)
    arrays, description = read_policy_file(policy_path)
    intact = tether.load(policy_path)
    OBSERVATIONS.seed(0)
    for _ in range(300):
        path = write_without_checksum(tmp_path / "changed", arrays, with_one_entry_changed(description, rng))
        loaded = unless_refused(tether.load, path)
        if not loaded or loaded.spaces == intact.spaces:
            continue
        action = unless_refused(loaded.act, OBSERVATIONS.sample())
        if action:
            assert all(np.isfinite(part).all() for part in action.values())


def assert_refused_in_little_memory(path, reason):
    tracemalloc.start()
    try:
        with pytest.raises(tether.TetherError, match=reason):
            tether.load(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("space", "leaf_index", "changes", "reason"),
    [
        ("action", 0, {"low": [math.nan, 0]}, "NaN or reversed"),
        ("action", 0, {"low": [2, 0]}, "NaN or reversed"),
        ("action", 0, {"low": [], "high": []}, "number of bounds"),
        ("action", 1, {"path": ["x"]}, "each other's places"),
        ("action", 1, {"high": [10**8 - 1]}, "claims .* outputs"),
        ("observation", 0, {"shape": [10**8]}, "claims observations"),
        ("observation", 1, {"high": [10**8 - 1]}, "weight is"),
        ("observation", 2, {"high": [0]}, "not an image"),
        ("observation", 2, {"shape": [100, 100, 100, 100]}, "claims observations"),
    ],
)
def test_an_impossible_space_is_refused_by_name_and_cheaply(space, leaf_index, changes, reason, policy_path, tmp_path):
    arrays, description = read_policy_file(policy_path)
    description[space][leaf_index].update(changes)
    assert_refused_in_little_memory(write_without_checksum(tmp_path / "changed", arrays, description), reason)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("normaliser.moments.0.variance", -1, "variance is negative"),
        ("normaliser.spans.1.low", 9, "span of .* is reversed"),
    ],
)
def test_impossible_statistics_are_refused_by_name_and_cheaply(name, value, reason, policy_path, tmp_path):
    arrays, description = read_policy_file(policy_path)
    arrays[name].fill(value)
    assert_refused_in_little_memory(write_without_checksum(tmp_path / "changed", arrays, description), reason)


class ReachedFirstUpdate(BaseException):
    """Stops a resumed run, and carries the state from which it would continue."""


@pytest.fixture
def resume_until_first_update(monkeypatch):
    """A function that returns the state from which a run resumes, or None if it is refused. Nothing is compiled."""

    def stop(self, state, *_, **__):
        raise ReachedFirstUpdate(state)

    def resume(run):
        with warnings.catch_warnings(action="ignore"):
            try:
                return unless_refused(tether.resume, run)
            except ReachedFirstUpdate as reached:
                return reached.args[0]

    monkeypatch.setattr(session, "RolloutStep", lambda *_, **__: None)
    monkeypatch.setattr(session._Session, "run", stop)
    return resume


def fresh_state_of(run):
    with warnings.catch_warnings(action="ignore"):
        plan = config.to_plan(config.read(run / config.NAME))
    with contextlib.closing(plan.environment()) as environment:
        return first_state(set_up(plan.resolved(environment), environment))


@pytest.mark.parametrize("sample", [None, "version-2/replay-trpo-pid"])
def test_a_damaged_checkpoint_is_the_same_or_refused(sample, intact_run, resume_until_first_update, tmp_path):
    run = shutil.copytree(SAMPLES / sample if sample else intact_run, tmp_path / "run")
    path = checkpoint.path_of(run, checkpoint.saved_updates(run, 0)[0], 0)
    data = path.read_bytes()
    template = fresh_state_of(run)
    intact = checkpoint.load(path, template)
    assert resume_until_first_update(run).progress == intact.progress

    # Setting up a run is slow, so the trials call only the reader.
    rng = random.Random(0)
    for trial in range(TRIALS):
        path.write_bytes(with_bytes_damaged(data, rng, in_header=trial % 4 > 0))
        loaded = unless_refused(checkpoint.load, path, template)
        if loaded:
            np.testing.assert_array_equal(flat(loaded.learner), flat(intact.learner))
            np.testing.assert_equal(loaded.position, intact.position)
            assert loaded.progress == intact.progress

    path.write_bytes(data[:-1])
    assert resume_until_first_update(run) is None


def damaged_content(path, rng):
    """Return the content of a text file, with either its bytes damaged or one of its entries changed."""
    data = path.read_bytes()
    if rng.random() < 0.25:
        return with_bytes_damaged(data, rng)
    if path.suffix == ".toml":
        try:
            return tomli_w.dumps(with_one_entry_changed(tomllib.loads(data.decode()), rng)).encode()
        except (TypeError, ValueError):
            # TOML cannot hold some of the odd values, so draw again.
            return damaged_content(path, rng)
    if path.suffix == ".json":
        return json.dumps(with_one_entry_changed(json.loads(data), rng)).encode()
    lines = with_one_entry_changed([json.loads(line) for line in data.splitlines()], rng)
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@pytest.mark.parametrize("name", ["config.toml", "metrics.jsonl", "summary.json", "ledger.json"])
@pytest.mark.slow
def test_a_damaged_text_file_raises_only_a_tether_error(
    name, intact_run, resume_until_first_update, tmp_path, monkeypatch
):
    run = tmp_path / "run"

    def image(chart, large=False):
        assert all(not (abs(curve.y) > 1e200).any() for curve in chart.curves)

    def compare():
        comparison = Comparison.of([intact_run, run])
        json.dumps(comparison.as_json(), allow_nan=False)
        str(comparison).encode()
        comparison.write(tmp_path / "both.html")

    monkeypatch.setattr(charts, "image", image)
    rng = random.Random(name)
    for _ in range(TRIALS):
        shutil.copytree(intact_run, run, dirs_exist_ok=True)
        (run / name).write_bytes(damaged_content(intact_run / name, rng))
        if name != "ledger.json":
            unless_refused(report, run)
            unless_refused(compare)
        resume_until_first_update(run)


@pytest.mark.parametrize(
    ("damage", "missing"),
    [
        (lambda lines: [lines[0], lines[1][:50]], "updates 2 to 4"),
        (lambda lines: [lines[0], *lines[2:]], "update 2"),
        (lambda lines: [*lines[:3], lines[3].strip()], "update 4"),
        (lambda lines: [], "updates 1 to 4"),
    ],
)
def test_a_gap_in_the_metrics_is_named_on_resuming_and_in_the_report(
    damage, missing, intact_run, tmp_path, monkeypatch
):
    def image(chart, large=False):
        return ""

    monkeypatch.setattr(charts, "image", image)
    run = shutil.copytree(intact_run, tmp_path / "run")
    path = run / metrics_log.NAME
    path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.warns(UserWarning, match=f"metrics of {missing} are missing"):
        assert tether.resume(run, steps=320, eval_episodes=0).metrics[-1]["update"] == 5
    assert f"no line for {missing}," in report(run).read_text(encoding="utf-8")


def test_a_doubled_line_of_metrics_is_named(intact_run, tmp_path):
    run = shutil.copytree(intact_run, tmp_path / "run")
    path = run / metrics_log.NAME
    path.write_text(path.read_text() * 2)
    with pytest.raises(tether.TetherError, match=r"line 5 .*update 1 cannot follow update 4"):
        tether.resume(run)
