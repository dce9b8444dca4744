import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tether.parallel_update import ParallelUpdate, in_parallel

HERE = jax.sharding.make_single_device_sharding(jax.devices()[0])


def tangle(state, x, key):
    """Parts that follow parts, twins, loops within loops, and results that are repeated, constant or untouched."""
    store = state["store"].at[0].set(x.sum())

    def inner(carry, _):
        a, b = in_parallel([functools.partial(jnp.sin, carry[0]), functools.partial(jnp.sin, carry[1] + store[0])])
        (c,) = in_parallel([lambda: a * b + jax.random.normal(key, a.shape)])
        return (c, carry[0]), c.sum()

    def outer(carry, _):
        return jax.lax.scan(inner, carry, length=2)

    def over_rows(carry, row):
        return sum(in_parallel([lambda: carry + row, lambda: row**2])), None

    (first, second), sums = jax.lax.scan(outer, (state["weights"], jnp.ones(3)), length=3)
    rows, _ = jax.lax.scan(over_rows, first, jnp.eye(3))
    return {"store": store, "weights": first, "kept": state["kept"]}, first, second, sums, rows, x, 1.5


@pytest.mark.parametrize("cores", [1, 3])
def test_stages_give_what_one_compiled_call_does(cores, monkeypatch):
    monkeypatch.setattr("tether.parallel_update.own_cores", lambda: cores)
    given = np.arange(3, dtype="f"), jax.random.key(0)
    ours, plain = ({"store": jnp.zeros(10**5), "weights": jnp.ones(3), "kept": jnp.ones(2)} for _ in range(2))
    staged, place = ParallelUpdate(tangle, (ours, *given), HERE, small=True), ours["store"].unsafe_buffer_pointer()
    for _ in range(2):
        (ours, *found), (plain, *expected) = staged(ours, *given), jax.jit(tangle)(plain, *given)
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), (ours, found), (plain, expected))
        arrays = jax.tree.leaves((ours, found))
        assert len({x.unsafe_buffer_pointer() for x in arrays if isinstance(x, jax.Array)}) == len(arrays) - 1
    assert ours["store"].unsafe_buffer_pointer() == place, "the store was copied"
