"""Calls the methods of a user's environment and of its wrappers, and checks that they follow Gymnasium's interface."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import connection
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from tether.errors import TetherError
from tether.spaces import Spaces


def split_reset(result: Any) -> tuple[Any, Mapping]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TetherError("reset must return (observation, info). Older Gym environments return the observation alone.")
    return result


def split_step(result: Any) -> tuple[Any, Any, Any, Any, Mapping]:
    """The five values of Gymnasium's `step`. If there are six, the third is a cost, and moves to `info["cost"]`."""
    count = len(result) if isinstance(result, (tuple, list)) else 1
    if count == 5:
        return result
    if count == 6:
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, {**info, "cost": cost}
    hint = ", as older Gym environments do" if count == 4 else ""
    raise TetherError(f"step returned {count} values{hint}. Return (observation, reward, terminated, truncated, info).")


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The `action_masks` method of the environment or of one of its wrappers, if there is one."""
    if hasattr(type(env), "action_masks"):
        return env.action_masks
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")
    return getattr(env, "action_masks", None)


def refuse_late_mask(spaces: Spaces, info: Mapping) -> None:
    """Refuse an action mask from an environment that gave none at reset. Ignoring it would allow illegal actions."""
    if "action_mask" in info and spaces.actions.choices and not spaces.mask_leaves:
        raise TetherError('step gives info["action_mask"], but reset does not. Give it from both.')


def require_distinct(envs: Sequence[Any]) -> None:
    """Refuse parallel environments that are really one object, even under different wrappers."""
    identities = {id(getattr(env, "unwrapped", env)) for env in envs}
    if len(identities) < len(envs):
        raise TetherError(
            "the factory returns the same environment every time, so parallel environments would overwrite each "
            "other's state. Make a new one on each call, or pass the instance itself."
        )


def layers(env: Any) -> list[Any]:
    """The environment's wrappers, from the outermost inwards, followed by the environment that they wrap."""
    attributes = getattr(env, "__dict__", {})
    # Gymnasium's wrappers call the inner environment `env`, and those of Stable-Baselines3 call it `venv`.
    inner = attributes.get("env", attributes.get("venv"))
    if hasattr(inner, "reset") and hasattr(inner, "step"):
        return [env, *layers(inner)]
    return [env]


def named_layers(env: Any) -> list[tuple[str, Any]]:
    return [(type(layer).__name__, getattr(layer, "__dict__", {})) for layer in layers(env)]


@contextlib.contextmanager
def replaced(layer: Any, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one object for the length of the `with` block."""
    # `setattr` is not used, because a wrapper may forward it to the environment inside.
    attributes = vars(layer)
    original = attributes.get(method)
    attributes[method] = replacement
    try:
        yield
    finally:
        if original is None:
            del attributes[method]
        else:
            attributes[method] = original


@contextlib.contextmanager
def intercepted(stack: Sequence[Any], method: str, handle: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """Send each call of `method` on a layer of the `stack` to `handle(layer, call)`, within the `with` block.

    `call` takes no arguments, and makes the original call.
    """

    def forward(layer: Any, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return handle(layer, lambda: original(*arguments, **keywords))

    with contextlib.ExitStack() as replacements:
        for layer in stack:
            if hasattr(layer, "__dict__"):
                replacement = functools.partial(forward, layer, getattr(layer, method))
                replacements.enter_context(replaced(layer, method, replacement))
        yield


def close(env: Any) -> None:
    unwrapped: Any = getattr(env, "unwrapped", None)
    if isinstance(unwrapped, AsyncVectorEnv) and _has_dead_worker(unwrapped):
        # Gymnasium's own `close` would hang or fail, so the remaining workers are killed instead.
        for process in unwrapped.processes:
            process.kill()
            process.join()
        unwrapped.closed = True
    elif hasattr(env, "close"):
        env.close()


def _has_dead_worker(env: AsyncVectorEnv) -> bool:
    return bool(connection.wait([process.sentinel for process in env.processes], timeout=0.1))
