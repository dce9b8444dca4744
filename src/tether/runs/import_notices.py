"""Names the code that a settings file is about to import, because that file may have come from someone else."""

from collections.abc import Callable, Sequence
from typing import Any

from tether.envs.source import Source
from tether.runs import controllers
from tether.runs.terminal import escaped
from tether.storage import config


def announce_imports(
    env: Any, announce: Callable[[str], None], named_controllers: Sequence[Any] = (), settings_file: str = config.NAME
) -> None:
    """Announce the file or module that `env` names, and the Python file of each of the `named_controllers`."""
    sources: list[Any] = [controllers.python_file(given) for given in named_controllers]
    if isinstance(env, str) and ":" in env:
        sources.insert(0, Source(env).file or env.rpartition(":")[0])
    for source in dict.fromkeys(str(source) for source in sources if source):
        announce(escaped(f"importing {source}, as {settings_file} asks"))
