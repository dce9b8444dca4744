"""A condition keeps its exact value, and gets a margin and a gradient."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tether.expressions.smoothing import SmoothExpression

GRID = [{"a": a, "b": b} for a, b in itertools.product(np.linspace(-2.05, 2.95, 6).tolist(), repeat=2)]
CONDITIONS = [
    "a > 1",
    "-1 < a < b",
    "a > 1 and b < 0",
    "a > 1 or b < 0",
    "not (a > 1 or b < 0)",
    "not a > 1 and (b > 2 or abs(b) < 1)",
]


def smoothed(text, values, definitions=None, scale=1.0):
    expression = SmoothExpression(text, definitions or {})
    scales = jnp.full(expression.num_differences, scale)
    return expression({"info": {name: jnp.asarray(value) for name, value in values.items()}}, scales, 0.5)


@pytest.mark.parametrize("text", CONDITIONS)
def test_the_value_is_that_of_python_and_the_margin_is_positive_where_it_holds(text):
    for values in GRID:
        result = smoothed(text, values)
        holds = eval(text, values.copy())
        assert float(result.value) == pytest.approx(float(holds), abs=1e-6)
        assert (result.margin > 0) == holds


@pytest.mark.parametrize(
    ("text", "signs"),
    [("a > 1", [1, 0]), ("not a > 1", [-1, 0]), ("a > 1 and b > 1", [1, 0]), ("a > 1 or b > 1", [0, 1])],
)
def test_the_gradient_moves_the_part_that_decides_the_condition(text, signs):
    gradient = jax.grad(lambda point: smoothed(text, dict(zip("ab", point, strict=True))).value)(jnp.array([0.2, 0.7]))
    assert np.sign(gradient).tolist() == signs


def test_a_condition_inside_an_output_is_found():
    def cost(a):
        return smoothed("3 * hot", {"a": a}, {"hot": "a > 1"}).value

    assert cost(1.5) == pytest.approx(3)
    # A sigmoid's slope at 0 is a quarter, over its width.
    assert jax.grad(cost)(1.0) == pytest.approx(3 * 0.25 / 0.5)


def test_the_margin_has_no_unit():
    in_kelvin = smoothed("a > 327", {"a": 325.0}, scale=4.0)
    in_millikelvin = smoothed("a > 327000", {"a": 325_000.0}, scale=4000.0)
    assert in_kelvin.margin == in_millikelvin.margin == -0.5
