"""How `sweep` and `tune` take the arguments of `train`, and end after Ctrl-C."""

import inspect
from collections.abc import Mapping
from typing import Any

from tether.errors import TetherError
from tether.runs.terminal import escaped, print_notice
from tether.runs.train import planned, train
from tether.studies import design
from tether.studies.study import ExecutionOptions, Study


def taken(
    name: str, env: Any, algorithm: Any, executor: Any, options: Mapping[str, Any]
) -> tuple[design.Table, ExecutionOptions]:
    bound = inspect.signature(train).bind(env, algorithm, **options)
    bound.apply_defaults()
    given = bound.arguments
    if given["coordinator"] not in (None, "off") or given["rank"] is not None:
        raise TetherError(f"{name} spreads its runs over machines by its executor. Leave coordinator and rank out.")
    return design.table_of(planned(given, name)), ExecutionOptions(
        given["out"], executor, given["callback"], given["progress"]
    )


def returned(study: Study, options: Mapping[str, Any]) -> Study:
    if study.interrupted:
        print_notice(
            f"The study was interrupted. It is saved in {escaped(study.folder)}, and the same call carries it on."
        )
        if options.get("raise_on_interrupt"):
            raise KeyboardInterrupt
    return study
