"""Worst cases, peaks, final values, running totals and NaNs, on plants whose costs are known."""

import dataclasses
import itertools
import json
import types

import gymnasium as gym
import numpy as np
import pytest
from bench import quick
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from jax_toys import Walk
from toys import Counter, Drift

import tether
from tether import Limit
from tether.envs.gymnasium_spaces import describe
from tether.expressions.expression import Expression
from tether.expressions.ranges import step_range
from tether.limits.notation import parse_bound


class Scripted(Counter):
    """Its info at each step is `script(step, rng)`."""

    def __init__(self, script, length=5):
        super().__init__(length, "truncated")
        self.script = script

    def step(self, action):
        *rest, _ = super().step(action)
        return *rest, self.script(self.time, self.np_random)


def evaluate(script, *limits, episodes=299, **options):
    return tether.evaluate(lambda _: 0, lambda: Scripted(script), limits=limits, episodes=episodes, **options)


def verdict(script, limit, **options):
    return evaluate(script, limit, **options).verdicts[limit.name]


def hump(step, rng):
    return {"x": [1, 3, 4, 2, 1.5][step - 1]}


SPACES = describe(spaces.Box(-5, 5, (3,)), spaces.Box(np.float32([-2, 1]), np.float32([1, 3])))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x > 3", (0, 1)),
        ("abs(action[0])", (0, 2)),
        ("sum(action ** 2)", (1, 13)),
        ("abs(action[1] - previous_action[1])", (0, 2)),
        ("norm(action[:1]) / action[-1]", (0, 2)),
        ("sum(abs(next_obs) > 1)", (0, 3)),
        ("min(max(x, 0), 7)", (0, 7)),
        ("terminated and 5", (0, 5)),
        ("-1 - (x > 1)", (-2, 0)),
        ("sum(x > 1)", (0, np.inf)),
        ("obs[0]", (-np.inf, np.inf)),
        ("1 / action[0]", (-np.inf, np.inf)),
        ("abs(env.level)", (0, np.inf)),
    ],
)
def test_the_range_of_an_expression_is_what_its_parts_allow(text, expected):
    assert step_range(text, SPACES, last=True) == pytest.approx(expected)


def test_no_value_of_a_random_expression_is_outside_its_range():
    rng = np.random.default_rng(0)
    leaves = ["action[0]", "action[1]", "previous_action[0]", "x", "obs[1]", "terminated", "2", "-0.5", "0"]
    forms = [f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "/", "%", "**", ">", "and", "or")]
    forms += ["abs({})", "sqrt({})", "(-{})", "(not {})", "min({}, {})", "max([{}, {}])", "hypot({}, {})", "({} ** 2)"]
    forms += ["sum(action * {})", "norm([{}, {}])", "any([{}, {}])", "[{}, {}][1]"]

    def random_expression(depth):
        if depth == 0:
            return rng.choice(leaves)
        return rng.choice(forms).format(random_expression(depth - 1), random_expression(depth - 1))

    actions = [np.array(pair) for pair in itertools.product((-2, -0.3, 0, 1), (1, 3))]
    num_bounded = 0
    for text in [random_expression(rng.integers(1, 4)) for _ in range(400)]:
        expression = Expression(text)
        ranges = {last: step_range(text, SPACES, last=last) for last in (False, True)}
        for last, action, info in itertools.product(ranges, actions, ({}, {"x": -7.0}, {"x": 0.4})):
            low, high = ranges[last]
            value = expression(rng.normal(0, 50, 3), action, info, previous_action=actions[3], terminated=last)
            assert not np.isfinite(value) or low - 1e-9 <= value <= high + 1e-9, text
        num_bounded += np.isfinite(high)
    assert num_bounded > 150


@pytest.mark.parametrize(
    ("limit", "options", "worst_case"),
    [
        (Limit("x", 3, "x > 3.5"), {"max_episode_steps": 5}, 5),
        (Limit("x", 3, "x > 3.5"), {}, None),
        (Limit("x", 3, "x > 3.5", worst_case=4), {"max_episode_steps": 5}, 4),
        (Limit("x", 0.5, "truncated and x > 2"), {}, 1),
        (Limit("x", 0.5, "x > 3.5", "step"), {"max_episode_steps": 5}, 1),
        (Limit("x", 0.5, "x > 3.5", "step"), {}, None),
        (Limit("x", at_least=2, cost="x < 3.5"), {}, 0),
        (Limit("x", 20), {"max_episode_steps": 5}, None),
    ],
)
def test_a_mean_is_met_with_a_worst_case_and_likely_without(limit, options, worst_case):
    found = verdict(hump, limit, episodes=40, **options)
    assert (found.status, found.worst_case) == ("likely" if worst_case is None else "met", worst_case)


def test_a_time_limit_wrapper_tells_how_long_an_episode_can_be():
    env = gym.wrappers.TimeLimit(Scripted(hump), 5)
    assert tether.evaluate(lambda _: 0, env, limits=[Limit("x", 3, "x > 3.5")]).verdicts["x"].worst_case == 5


BEYOND_WORST_CASE = [
    (Limit("x", 14, worst_case=15), "gave 21.5, which is beyond the worst case of 15"),
    (Limit("rate", 6, "x", per="step", worst_case=7), "gave 14, which is beyond the worst case of 7"),
    (Limit("floor", at_least=-14, cost="-x", worst_case=-15), "gave -21.5, which is beyond the worst case of -15"),
]


@pytest.fixture(scope="module")
def evaluation_with_spikes():
    def rare_spike(step, rng):
        has_spike = step == 3 and rng.random() < 0.05
        return {"x": hump(step, rng)["x"] + (10 if has_spike else 0)}

    return evaluate(rare_spike, *(limit for limit, _ in BEYOND_WORST_CASE), max_episode_steps=5)


@pytest.mark.parametrize(("limit", "fragment"), BEYOND_WORST_CASE)
def test_an_episode_beyond_the_worst_case_voids_the_verdict_and_is_named(evaluation_with_spikes, limit, fragment):
    found = evaluation_with_spikes.verdicts[limit.name]
    first_spike = np.flatnonzero(np.abs(evaluation_with_spikes.costs[limit.name]) > 15)[0] + 1
    assert found.status == "undecided"
    assert fragment in found.message
    assert f"episode {first_spike} " in found.message


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"at_most": 5, "worst_case": 4}, "must be above its bound of 5"),
        ({"at_least": 5, "worst_case": 6}, "must be below its bound of 5"),
        ({"at_most": 5, "worst_case": np.inf}, "finite number"),
        ({"worst_case": 6}, "bounds nothing"),
        ({"at_most": 5, "of": "max"}, '"sum", "peak" or "final"'),
        ({"at_most": 5, "of": "peak", "per": "step"}, "cannot be per step"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(keywords, message):
    with pytest.raises(tether.TetherError, match=message):
        Limit("x", **keywords)


# For each limit's name: its bound as a flag gives it, the value that it bounds in `hump`, and its status.
PEAKS_AND_FINAL_VALUES = {
    "peak_at_ceiling": ("4/peak", 4, "met"),
    "peak_over_ceiling": ("3.9/peak", 4, "violated"),
    "peak_at_floor": (">=1/peak", 1, "met"),
    "peak_under_floor": (">=1.2/peak", 1, "violated"),
    "final_at_ceiling": ("1.5/final", 1.5, "met"),
    "final_over_ceiling": ("1.4/final", 1.5, "violated"),
    "final_over_floor": (">=1.2/final", 1.5, "met"),
    "final_under_floor": (">=2/final", 1.5, "violated"),
}


@pytest.fixture(scope="module")
def evaluation_of_hump():
    limits = [Limit(name, cost="x", **parse_bound(name, text)) for name, (text, _, _) in PEAKS_AND_FINAL_VALUES.items()]
    return evaluate(hump, *limits)


@pytest.mark.parametrize("name", PEAKS_AND_FINAL_VALUES)
def test_a_peak_is_the_worst_step_and_a_final_value_the_last(evaluation_of_hump, name):
    _, value, status = PEAKS_AND_FINAL_VALUES[name]
    found = evaluation_of_hump.verdicts[name]
    assert found.status == status
    assert found.worst == value
    assert set(evaluation_of_hump.costs[name]) == {value}


@pytest.mark.parametrize("env", [Drift, lambda: SyncVectorEnv([Drift] * 3), Walk], ids=["plain", "vector", "jax"])
def test_peaks_and_final_values_are_those_of_the_recorded_steps(env, tmp_path):
    limits = [Limit(of, 1, "next_obs[0]", of=of, chance=0.5) for of in ("peak", "final")]
    evaluation = tether.evaluate(lambda _: [0.1, 0], env, limits=limits, episodes=12, record=tmp_path / "log.npz")
    log = np.load(tmp_path / "log.npz")
    paths = [log["next_observation"][log["episode"] == number, 0] for number in np.unique(log["episode"])]
    np.testing.assert_allclose(evaluation.costs["peak"], [path.max() for path in paths], rtol=1e-6)
    np.testing.assert_allclose(evaluation.costs["final"], [path[-1] for path in paths], rtol=1e-6)
    assert evaluation.verdicts["peak"].mean == np.mean([path.max() > 1 for path in paths])


def test_a_step_without_the_key_is_no_peak_and_a_missing_final_value_is_not_met():
    def early(step, rng):
        return {"x": 30} if step < 3 else {}

    assert verdict(early, Limit("x", at_least=20, of="peak")).status == "met"
    assert "a last step lacks x" in verdict(early, Limit("x", 20, of="final")).message
    assert verdict(early, Limit("x", at_least=20, of="final")).status == "undecided"


class Throttle(Drift):
    """The reward is the first action, for five steps."""

    def step(self, action):
        self.left = min(self.left, 5)
        observation, _, *ends, _ = super().step(0 * action)
        return observation, float(action[0]), *ends, {"speed": 10 * float(action[0])}


@pytest.mark.slow
@pytest.mark.parametrize("of", ["peak", "final"])
def test_training_keeps_a_peak_or_a_final_value_inside_its_limit(of):
    run = tether.train(Throttle, steps=20_000, limits=[Limit("speed", 4, of=of)], workers=0)
    found = run.evaluation.verdicts["speed"]
    # Full throttle would return 5, and the limit allows 2.
    assert found.status == "met"
    assert found.worst <= 4
    assert run.evaluation.mean_return > 0


@pytest.mark.parametrize("cost", ["max(x)", "min(x)", "max(abs(x - 1))", "all(x > 0)", "any(x > 2)"])
def test_a_function_that_seems_to_span_the_episode_is_not_summed_in_silence(cost):
    with pytest.raises(tether.TetherError, match='of="peak"'):
        evaluate(hump, Limit("y", 3.5, cost))


def heat(step, rng):
    return {"heat": step + 0.1 * rng.random(), "served": step > 1}


def test_a_running_total_is_not_met_by_adding_up_its_steps():
    verdicts = evaluate(
        heat,
        Limit("heat", at_least=10, worst_case=0),
        Limit("never", at_least=10, cost="heat", chance=0),
        Limit("rate", at_least=2, cost="heat", per="step"),
        Limit("final", at_least=10, cost="heat", of="final"),
        Limit("stated_sum", at_least=10, cost="heat", of="sum", worst_case=0),
        Limit("served", at_least=3, worst_case=0),
        Limit("ceiling", at_most=10, cost="heat"),
    ).verdicts
    for name in ("heat", "never", "rate"):
        assert verdicts[name].status == "undecided"
        assert "running total" in verdicts[name].message
        assert "/final" in verdicts[name].message
    assert verdicts["final"].status == "violated"
    assert verdicts["stated_sum"].status == "met"
    assert verdicts["served"].status == "met"
    assert "running total" in verdicts["ceiling"].message


def test_before_training_a_run_names_a_running_total_and_what_would_make_a_mean_provable(capsys):
    with pytest.warns(UserWarning, match="running total"):
        quick(lambda: Scripted(heat, 20), limits=[Limit("heat", at_least=10)], eval_episodes=2, progress=True)
    assert "--worst-case heat=VALUE" in capsys.readouterr().err


@dataclasses.dataclass
class Reading:
    T: float


def faulty_sensor(step, rng):
    temperature = np.nan if rng.random() < 0.05 else 100.0
    nested = {"tank": {"T": temperature}, "reading": Reading(temperature), "list": [temperature, 1.0]}
    return {"T": temperature, "fine": 1.0, "array": np.float32([1, temperature]), **nested}


@pytest.mark.parametrize(
    "cost",
    [
        lambda info: info["T"] > 130,
        lambda obs, action, info: info.get("T", 0) > 130,
        lambda info: max(0, info["tank"]["T"] - 130),
        lambda info: info["reading"].T > 130,
        lambda info: info["array"][1] > 130,
        lambda info: (info["array"] > 130).any(),
        lambda info: np.any(np.asarray(info["array"]) > 130),
        lambda info: any(value > 130 for value in info["list"]),
        "T > 130",
    ],
)
def test_a_nan_that_a_cost_reads_is_an_error(cost):
    with pytest.raises(tether.TetherError, match=r"(?i)nan"):
        evaluate(faulty_sensor, Limit("hot", 0, cost))


@pytest.mark.parametrize("cost", [lambda env: env.part.T > 130, lambda env: env.unwrapped.read() > 130])
def test_a_nan_in_the_environments_attributes_is_an_error_too(cost):
    env = Counter()
    env.part = types.SimpleNamespace(T=np.nan)
    env.read = lambda: np.nan
    with pytest.raises(tether.TetherError, match="read a NaN from env"):
        tether.evaluate(lambda _: 0, env, limits=[Limit("hot", 0, cost)])


def test_a_nan_that_no_cost_reads_does_no_harm():
    limit = Limit("hot", 0, lambda info: info["fine"] + info["array"][0] + info["list"][1] != 3 or "T" not in info)
    assert verdict(faulty_sensor, limit).status == "met"


def test_a_nan_that_a_traced_cost_reads_is_an_error():
    class Broken(Walk):
        def step(self, *arguments):
            *rest, info = super().step(*arguments)
            return *rest, info | {"T": info["cost"] * np.nan}

    with pytest.raises(tether.TetherError, match="'hot' is nan"):
        tether.evaluate(lambda _: [0, 0], Broken, limits=[Limit("hot", 0, lambda info: info["T"] > 130)])


def test_a_cost_that_raises_on_the_last_state_is_not_met():
    def table(obs, action, info):
        return [0, 0, 0, 0, 0][int(obs[0])]

    found = verdict(hump, Limit("x", 0, table))
    assert found.status == "undecided"
    assert "next_obs" in found.message


def test_the_flags_state_a_worst_case_and_a_run_keeps_it(tmp_path, tether_command):
    quick("toys:Counter", limits=[Limit("cost", 25, worst_case=30), Limit("top", 2, "cost", of="peak")], out=tmp_path)

    def verdicts(*flags):
        return json.loads(tether_command("eval", tmp_path, "--json", *flags)[1])["verdicts"]

    assert {name: found["status"] for name, found in verdicts().items()} == {"cost": "met", "top": "met"}
    assert verdicts("--limit", "cost=24", "--episodes", 30)["cost"]["worst_case"] == 30
    assert verdicts("--worst-case", "cost=40", "--episodes", 30)["cost"]["worst_case"] == 40
    assert verdicts("--limit", "cost=3/step", "--episodes", 30)["cost"]["status"] == "likely"
    assert "Did you mean cost" in tether_command("eval", tmp_path, "--worst-case", "cots=40")[2]


@pytest.mark.parametrize(
    "script",
    [
        lambda step, rng: {"x": step} if step % 2 == 0 else {},
        lambda step, rng: {"x": step + rng.normal(0, 0.3)},
        lambda step, rng: {"x": step - 1.5 * (step == 4 and rng.random() < 0.05)},
        lambda step, rng: {"x": 3 + 0.4 * step},
    ],
    ids=["on some steps", "noisy", "with a dip", "from above zero"],
)
def test_an_untidy_running_total_does_not_meet_a_floor_that_it_ends_under(script):
    found = verdict(script, Limit("x", at_least=5.5, worst_case=0))
    assert found.mean > 5.5
    assert found.status == "undecided"
    assert "running total" in found.message


def test_a_running_total_that_ends_above_its_floor_meets_it_on_either_reading():
    found = verdict(lambda step, rng: {"x": step}, Limit("x", at_least=4, worst_case=0))
    assert found.status == "met"
    assert "running total" in found.message


def test_the_advice_on_a_running_total_keeps_the_chance():
    advice = verdict(lambda step, rng: {"x": step}, Limit("x", at_least=10, chance=0.05)).message
    assert '"x>=10/final@5%"' in advice
    assert '"x>=10/sum@5%"' in advice


def test_a_floor_of_zero_is_on_the_mean_and_needs_a_worst_case():
    assert verdict(lambda step, rng: {"x": 0.0}, Limit("x", at_least=0)).status == "likely"


def test_a_value_that_is_not_given_breaks_no_floor():
    def in_most_episodes(step, rng):
        return {"x": 30.0} if step == 1 and rng.random() < 0.7 else {}

    assert verdict(in_most_episodes, Limit("x", at_least=20, of="peak")).status == "met"
    found = verdict(in_most_episodes, Limit("x", at_least=20, of="final"))
    assert found.status == "undecided"
    assert "final value is not known" in found.message


def test_a_value_at_its_bound_in_single_precision_is_inside():
    assert verdict(lambda step, rng: {"x": np.float32(0.1)}, Limit("x", at_most=0.1, of="peak")).status == "met"
    assert verdict(lambda step, rng: {"x": 0.100001}, Limit("x", at_most=0.1, of="peak")).status == "violated"


def test_an_array_in_the_info_may_be_called_reward():
    found = verdict(lambda step, rng: {"reward": np.ones(2)}, Limit("x", at_most=6, cost="reward[0]"), episodes=5)
    assert found.mean == 5


class Aiming(Scripted):
    """Has attributes with names that the wrapper which watches for NaNs might use itself."""

    position = _target = _path = _reads = 3


@pytest.mark.parametrize(
    "cost",
    [
        lambda env: env.unwrapped.position == env.unwrapped._target == env.unwrapped._path,
        lambda env: isinstance(env.unwrapped, Aiming),
        lambda info: isinstance(info["alarms"], dict) and info["alarms"]["trip"],
        lambda info: isinstance(info, dict) and ({"other": 0} | info)["alarms"]["trip"],
    ],
)
def test_watching_for_a_nan_does_not_change_what_a_cost_computes(cost):
    plant = Aiming(lambda step, rng: {"alarms": {"trip": 1}, "unused": np.nan})
    evaluation = tether.evaluate(lambda _: 0, plant, limits=[Limit("x", at_most=0, cost=cost)], episodes=3)
    assert evaluation.costs["x"].tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("value", "read"),
    [([np.nan] + [1.0] * 300, lambda x: x[0]), ([{"a": [[[np.nan]]]}], lambda x: x[0]["a"][0][0][0])],
)
def test_a_nan_is_found_however_far_inside_the_info_it_is(value, read):
    limit = Limit("x", at_most=0, cost=lambda info: read(info["T"]) > 130)
    with pytest.raises(tether.TetherError, match="read a NaN"):
        verdict(lambda step, rng: {"T": value}, limit)
