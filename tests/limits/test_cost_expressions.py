"""A cost that is written as text computes what it says, and a mistake in the text is pointed at."""

import math

import numpy as np
import pytest

import tether
from tether.expressions.expression import Expression


def caret_column(error):
    """The column of the expression at which an error's caret points. The expression is indented by four spaces."""
    caret_line = str(error).splitlines()[2]
    assert caret_line.lstrip(" ") == "^"
    return caret_line.index("^") - 4


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("speed > 3.2", 1),
        ("1 < speed < 3", 0),
        ("-(speed > 1) - (speed > 2)", -2),
        ("hypot(obs[0], obs[-1]) / 2", 2.5),
        ("max(0, abs(action['turn'][0]) - 1, 0.1) + min(speed, 2) ** 2 % 3", 1.5),
        ("info['odd key'] * 2", 14),
    ],
)
def test_an_expression_computes_what_it_says(text, value):
    obs = np.array([3, 4])
    action = {"turn": np.array([-1.5])}
    info = {"speed": 4, "odd key": 7}
    assert Expression(text)(obs, action, info) == value


@pytest.mark.parametrize(
    ("text", "column"),
    [("speed >", 7), ("1 + open('x')", 4), ("obs.real", 0), ("obs[speed]", 4), ("1 + 'a'", 4), ("2 * abs(1, 2)", 4)],
)
def test_a_malformed_expression_points_at_its_fault(text, column):
    with pytest.raises(tether.TetherError) as caught:
        tether.Limit("cost", 1, text)
    assert caret_column(caught.value) == column


@pytest.mark.parametrize("text", ["1+" * 300 + "1", "-" * 400 + "1", "(" * 240 + "1" + ")" * 240, "", "1\0"])
def test_an_oversized_or_empty_expression_is_refused(text):
    with pytest.raises(tether.TetherError, match=r"may have 500 characters|nested more than|not a whole expression"):
        tether.Limit("cost", 1, text)


def test_a_comparison_with_nan_does_not_look_safe():
    assert np.isnan(Expression("speed > 3")(None, None, {"speed": np.nan}))


def test_a_key_of_the_info_takes_precedence_over_an_input_of_the_same_name():
    assert Expression("reward + terminated")(None, None, {"reward": 5}, reward=1.0, terminated=True) == 6


@pytest.mark.parametrize(
    "text",
    [
        "x > 1 and not y > 5 or obs[0] == 9",
        "(x and y) + (0 or x) + (not x)",
        "1 < x <= 2 < y != 4",
        "sum(abs(obs[1:] - 2 * obs[:-1])) / norm(obs[::2])",
        "any(obs > 2.5) + 2 * all(obs[-2:] > 0) + 4 * all(obs > 0)",
        "sqrt(sum(obs ** 2)) - max(obs) * min(abs(obs))",
        "norm([x, y]) + (obs * x)[1] + sum(grid[:, 0]) + grid[1, 1]",
    ],
)
def test_an_expression_gives_what_python_gives(text):
    rng = np.random.default_rng(0)
    for _ in range(20):
        obs = rng.normal(1, 2, 4)
        info = {"x": rng.integers(3), "y": rng.integers(7), "grid": rng.random((2, 2))}
        expected = eval(text, {"obs": obs, "norm": np.linalg.norm, "sqrt": math.sqrt, **info})
        assert Expression(text)(obs, None, info) == pytest.approx(float(expected))


@pytest.mark.parametrize("text", ["not x", "x and 0", "x or 0", "any(x > 1)", "all([x, 0])", "0 or x < 1"])
def test_nan_never_looks_safe(text):
    assert np.isnan(Expression(text)(None, None, {"x": np.nan}))


@pytest.mark.parametrize(
    ("text", "column", "advice"),
    [
        ("x > 1 && y > 1", 6, "write `and`"),
        ("2 * ((x > 1) | y)", 5, "write `or`"),
        ("1 + np.abs(x)", 4, r"Write abs\(x\)"),
        ("x ^ 2", 0, r"write \*\*"),
        ("x = 1", 2, "write =="),
        ("1 + (x if y else 0)", 5, r"\(c\) \* a"),
        ("é + env.unwrapped._secret", 4, "private"),
        ("1 + env.step(0)", 4, "call is not allowed"),
        ("obs.shape", 0, "only env has attributes"),
        ("sum(x, y)", 0, r"sum\(\[x, y\]\)"),
        ("obs > 1", 0, "use sum, any"),
        ("1 + sum(obs[5:])", 8, "not one number"),
        ("1 + sum(obs + obs[:2])", 8, "do not fit"),
    ],
)
def test_a_refusal_points_at_the_fault_and_says_what_to_write(text, column, advice):
    with pytest.raises(tether.TetherError, match=advice) as caught:
        Expression(text)(np.ones(3), None, {"x": 1, "y": 1})
    assert caret_column(caught.value) == column


@pytest.mark.parametrize(
    ("text", "without_quality", "with_quality"),
    [
        ("quality < 0.9", 0, 1),
        ("1 - quality", 0, 0.5),
        ("not quality", 0, 0),
        ("fuel + 10 * quality", 2, 7),
        ("quality > 1 or fuel > 1", 1, 1),
        ("abs(info['quality'] - 300) > 5", 0, 1),
    ],
)
def test_a_part_that_reads_only_missing_keys_costs_nothing(text, without_quality, with_quality):
    expression = Expression(text)
    assert expression(None, None, {"fuel": 2}) == without_quality
    assert expression(None, None, {"fuel": 2, "quality": 0.5}) == with_quality
