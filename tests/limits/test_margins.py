"""A condition's margin is positive exactly where the condition holds."""

import numpy as np
import pytest

from tether.expressions.expression import Expression
from tether.expressions.margins import margin_of


@pytest.mark.parametrize(
    "condition",
    ["a > 0.2", "a <= b", "-0.5 < a < 0.5", "a > 0 and not b > 0.3", "not (a < 0 or abs(b) >= 0.5)"],
)
def test_the_sign_of_the_margin_agrees_with_python(condition):
    margin = margin_of(Expression(condition))
    for a, b in np.random.default_rng(0).uniform(-1, 1, (100, 2)):
        assert (margin(None, None, {"a": a, "b": b}) > 0) == eval(condition, {"a": a, "b": b})


def test_a_number_has_no_margin():
    assert margin_of(Expression("a + b")) is None
