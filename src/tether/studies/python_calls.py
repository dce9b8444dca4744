"""What the Python functions `sweep` and `tune` share: reading the arguments of `train`, and reporting Ctrl-C."""

import inspect
from collections.abc import Mapping
from typing import Any

from tether.errors import TetherError
from tether.runs.terminal import escaped, print_notice
from tether.runs.train import plan_from_arguments, train
from tether.studies import design
from tether.studies.study import ExecutionOptions, Study


def read_arguments(
    function_name: str, env: Any, algorithm: Any, executor: Any, options: Mapping[str, Any]
) -> tuple[design.Table, ExecutionOptions]:
    """Check the arguments as `train` would, and split them into the runs' settings and the study's own options."""
    bound = inspect.signature(train).bind(env, algorithm, **options)
    bound.apply_defaults()
    given = bound.arguments
    if given["coordinator"] not in (None, "off") or given["rank"] is not None:
        raise TetherError(
            f"{function_name} spreads its runs over machines by its executor. Leave coordinator and rank out."
        )
    table = design.table_of(plan_from_arguments(given, function_name))
    execution = ExecutionOptions(
        out=given["out"], executor=executor, callback=given["callback"], progress=given["progress"]
    )
    return table, execution


def report_interruption(study: Study, options: Mapping[str, Any]) -> None:
    """If Ctrl-C stopped the study, say where it is saved, and raise KeyboardInterrupt if the `options` ask for that."""
    if not study.interrupted:
        return
    print_notice(f"The study was interrupted. It is saved in {escaped(study.folder)}, and the same call continues it.")
    if options.get("raise_on_interrupt"):
        raise KeyboardInterrupt
