"""Functions of a 6 by 6 weight matrix and a vector of 6 entries, which use what a stage might."""

import jax
import jax.numpy as jnp
import numpy as np

FUNCTIONS = {
    "products": lambda w, x: w @ x + x @ w + (x.reshape(2, 3) @ w[:3, :3]).ravel() + x @ x,
    "outer product": lambda w, x: (x.reshape(2, 3).T @ x.reshape(2, 3)) * w[0, 0] + w[:3, :2] @ x.reshape(2, 3),
    "moves": lambda w, x: jnp.stack([jnp.roll(x, 2), x[::-1], jnp.pad(x[1:5], 1), x[np.array([3, 3, 0, 5, 1, -2])]]).T,
    "shift register": lambda w, x: jnp.concatenate([x[2:], jnp.ones(1), w[0, :2], jnp.tile(x[::3], 2)]),
    "reductions": lambda w, x: x.reshape(2, 3).sum(0) + x.max() - x.reshape(3, 2).min(1) + x.mean() + x.argmax(),
    "logic": lambda w, x: jnp.where((x > 0).any() & ~(x > -1).all() | (x >= w[1]), jnp.sign(x), jnp.abs(x) ** 3),
    "integers": lambda w, x: jnp.clip(jnp.abs((3 * x).astype(int) - jnp.arange(6)), 1, 4) * -jnp.sign(x.argmax() - 2),
    "activations": lambda w, x: jax.nn.softmax(x) + jax.nn.elu(x) - jax.nn.silu(-x) + jax.nn.softplus(x) * jnp.sin(x),
    "rounding": lambda w, x: jnp.round(3 * x) - jnp.floor(x) + jnp.isfinite(x) / jax.lax.rsqrt(jnp.square(x) + 1),
    "large integers": lambda w, x: jnp.clip((x * 1e10).astype(int), -5, 5) + jnp.clip((x > 0).astype(int), 0, 2),
    "the tail of a sigmoid": lambda w, x: jnp.log(jax.nn.sigmoid(x - 19)),
    "an index outside": lambda w, x: x + jnp.take(np.int32([1, 2]), np.int32([0, 5, 1, 0, 0, 1]), fill_value=7),
    "a fixed condition": lambda w, x: jnp.where(w[0] > 100, x * w[1], x),
    "weights alone": lambda w, x: jnp.tanh(w.T).sum(1),
}
