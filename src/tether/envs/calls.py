"""Calls on a user's environment, and what they must give."""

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
    """The five values of Gymnasium's `step`. Of six, the third is a cost, and moves to `info["cost"]`."""
    count = len(result) if isinstance(result, (tuple, list)) else 1
    if count == 5:
        return result
    if count == 6:
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, {**info, "cost": cost}
    old = ", as older Gym environments do" if count == 4 else ""
    raise TetherError(f"step returned {count} values{old}. Return (observation, reward, terminated, truncated, info).")


def mask_method(env: Any) -> Callable[[], Any] | None:
    if hasattr(type(env), "action_masks"):
        return env.action_masks
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")
    return getattr(env, "action_masks", None)


def refuse_late_mask(spaces: Spaces, info: Mapping) -> None:
    """For an environment that gave no mask at first. To ignore one now would send it illegal actions."""
    if "action_mask" in info and spaces.actions.choices and not spaces.mask_leaves:
        raise TetherError('step gives info["action_mask"], but reset does not. Give it from both.')


def require_distinct(envs: Sequence[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise TetherError(
            "the factory returns the same environment every time, so its copies would trample each other. "
            "Make a new one on each call, or pass the instance itself."
        )


def layers(env: Any) -> list[Any]:
    """It and all that it wraps, from the outside in."""
    held = getattr(env, "__dict__", {})
    inner = held.get("env", held.get("venv"))
    return [env, *layers(inner)] if hasattr(inner, "reset") and hasattr(inner, "step") else [env]


@contextlib.contextmanager
def intercepted(stack: Sequence[Any], method: str, handle: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """For a while, a call of that method on one of these layers goes to `handle(layer, call)` instead."""

    def forward(layer: Any, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return handle(layer, lambda: original(*arguments, **keywords))

    with contextlib.ExitStack() as restore:
        for layer in stack:
            if hasattr(layer, "__dict__"):
                stand_in = functools.partial(forward, layer, getattr(layer, method))
                restore.enter_context(replaced(layer, method, stand_in))
        yield


@contextlib.contextmanager
def replaced(layer: Any, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method of one object for a while."""
    attributes = vars(layer)
    own = attributes.get(method)
    attributes[method] = stand_in
    try:
        yield
    finally:
        if own is None:
            del attributes[method]
        else:
            attributes[method] = own


def named_layers(env: Any) -> list[tuple[str, Any]]:
    return [(type(layer).__name__, getattr(layer, "__dict__", {})) for layer in layers(env)]


def close(env: Any) -> None:
    """A Gymnasium vector with a dead worker would hang or fail in closing, so its other workers are just ended."""
    processes = env.unwrapped.processes if isinstance(getattr(env, "unwrapped", None), AsyncVectorEnv) else []
    if processes and connection.wait([process.sentinel for process in processes], timeout=0.1):
        for process in processes:
            process.kill()
            process.join()
        env.unwrapped.closed = True
    elif hasattr(env, "close"):
        env.close()
