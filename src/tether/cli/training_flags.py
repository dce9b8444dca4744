"""Reads the settings of a new run from a command line and a settings file, for `train`, `sweep` and `tune`.

Which flags exist depends on the algorithm, the constraint method and the network. The command line is therefore parsed
twice: first for those choices alone, and then with the flags that they bring.
"""

import os
from collections.abc import Sequence
from typing import Any

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli import settings_file
from tether.cli.flags import add_plant_flags, merge_flags, parse_pairs
from tether.cli.parser import Parser
from tether.cli.spelling import ENV_NAME
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.policy.networks import NETWORKS
from tether.runs import controllers, stored_limits
from tether.runs.import_notices import announce_imports
from tether.runs.terminal import escaped, print_notice
from tether.storage import config
from tether.training.default_algorithm import DEFAULT_ALGORITHMS

# Headings in the help. Any other group of settings is headed by the name of its class.
_GROUP_TITLES = {"options": "the run", "network": "the network"}
# These flags have no setting of the same name, but a misspelt flag may be meant as one of them.
_FLAGS_WITHOUT_SETTINGS = ("config", "limit", "cost", "env_arg", "randomise")


def read_training_flags(
    parser: Parser, arguments: Sequence[str], command_flag_names: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add the flags of training to `parser`, and parse the command line.

    `command_flag_names` names the flags that the command has already added, and that are not settings of the run.

    Returns:
        The table of the run's settings, and the values of the command's own flags.
    """
    choices = _read_choices(parser.command, arguments)
    config_file = choices.pop("config", None)
    from_file = settings_file.read(config_file) if config_file else {}
    chosen_table = merge_flags(from_file, choices)
    _add_training_flags(parser, chosen_table)

    def explain_unknown(name: str) -> None:
        # Building a plan with the unknown setting raises an error that names its algorithm, or a similar spelling.
        if name not in ("version", "network"):
            also_known = (*_FLAGS_WITHOUT_SETTINGS, *command_flag_names)
            config.to_plan({**chosen_table, "env": "", name: None}, also_known=also_known)

    flags = parser.read(arguments, explain_unknown)
    flags.pop("config", None)
    command_flags = {name: flags.pop(name) for name in command_flag_names if name in flags}
    if "env" in flags:
        _refuse_file_as_environment(flags["env"])
    not_overridden = {name: value for name, value in from_file.items() if name not in flags}
    if config_file:
        announce_imports(not_overridden.get("env"), print_notice, _controllers_in(not_overridden), config_file.name)

    table = _merge_with_inherited_limits(from_file, flags)
    # A study opens `start_from` only after it has made a simulator, which may change the working folder.
    if "start_from" in table and not config.is_object(table["start_from"]):
        table["start_from"] = controllers.with_absolute_path(table["start_from"])
    _, fallback = config.split_fallback(table.get("fallback"))
    if fallback is not None:
        table["fallback"] = controllers.with_absolute_path(fallback)
    return table, command_flags


def _controllers_in(table: dict[str, Any]) -> list[Any]:
    return [table.get("start_from"), table.get("fallback")]


def _read_choices(command: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Parse only the flags that decide which other flags exist."""
    parser = Parser(command, add_help=False)
    _add_choice_flags(parser)
    choices, _ = parser.read_known(arguments)
    # Reading an environment's argument may import the environment, which must not happen before it is announced.
    choices.pop("env_arg", None)
    choices.pop("randomise", None)
    return choices


def _add_choice_flags(parser: Parser) -> None:
    default = (
        "model-gradient for a Plant with equations; cma-es with --track; replay-trpo for most other continuous "
        "control; ppo otherwise, or if a setting that only ppo has is given"
    )
    parser.add_argument("--algo", metavar="NAME", help=f"The algorithm: {', '.join(ALGORITHMS)} (default {default})")
    methods = ", ".join(CONSTRAINT_METHODS)
    parser.add_argument("--enforce", metavar="METHOD", help=f"The constraint method: {methods} (default pid)")
    if len(NETWORKS) > 1:
        parser.add_argument("--network", metavar="KIND", help=f"One of {', '.join(NETWORKS)}")
    settings_file.add_flag(parser)
    add_plant_flags(parser)


def _add_training_flags(parser: Parser, chosen_table: dict[str, Any]) -> None:
    parser.add_subject("env", "A Gymnasium id, module:Id or file.py:Name", required=False)
    parser.add_argument("--start-from", metavar="X", help="Start from a run, a policy, file.py:Name or FILE.onnx")
    parser.add_switch("--no-limits", "Train without the limits that --start-from or --config would bring")
    parser.add_argument("--logs", metavar="FILE", help="Learn from logged steps: .csv, .npz or a Minari dataset")
    _add_choice_flags(parser)
    for group, record in config.record_classes_of(chosen_table).items():
        parser.add_settings(_GROUP_TITLES.get(group, record.__name__), record)
    if "algo" not in chosen_table:
        _add_default_algorithm_flags(parser)


def _add_default_algorithm_flags(parser: Parser) -> None:
    """Add the settings of each algorithm that may be the default, which is chosen once the environment is made."""
    shared = set.intersection(*(set(settings.fields(algorithm)) for algorithm in DEFAULT_ALGORITHMS))
    parser.add_settings("whichever algorithm is chosen", DEFAULT_ALGORITHMS[-1], only=shared, show_defaults=False)
    for algorithm in DEFAULT_ALGORITHMS:
        parser.add_settings(f"{algorithm.__name__} alone", algorithm, only=settings.fields(algorithm).keys() - shared)


def _refuse_file_as_environment(env: str) -> None:
    if env.endswith(".toml"):
        raise TetherError(f"{env} is a settings file, not an environment. Write --config {env}.")
    if os.path.isfile(os.path.join(env, config.NAME)) and not ENV_NAME.fullmatch(env):
        raise TetherError(f"{env} is a run, not an environment. Use tether resume {env}, or --start-from {env}.")


def _merge_with_inherited_limits(from_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Merge the flags into the file's settings. A run that states no limits inherits those of its starting policy."""
    if flags.pop("no_limits", False):
        if "limit" in flags or "cost" in flags:
            raise TetherError("--no-limits contradicts --limit and --cost. Leave one of them out.")
        return merge_flags(from_file | {"limits": {}}, flags)
    start_from = flags.get("start_from", from_file.get("start_from"))
    if start_from is None or config.is_object(start_from) or "limits" in from_file:
        return merge_flags(from_file, flags)

    start_limits = stored_limits.entries_of_start(start_from)
    stated_limits = parse_pairs("limit", flags.get("limit", ()))
    inherited = start_limits
    if stated_limits:
        # `--limit` replaces the starting policy's limits, but a limit with the same name as before keeps its cost.
        inherited = {name: entry for name, entry in start_limits.items() if name in stated_limits}
    table = merge_flags(from_file | {"limits": inherited}, flags)
    advice = 'Give it as an expression with --cost "NAME=EXPR", state others with --limit, or add --no-limits.'
    stored_limits.refuse_function_costs(table["limits"], advice)

    dropped = [name for name in start_limits if name not in inherited]
    if dropped:
        print_notice(escaped(f"--limit replaces the limits of {start_from}, so none is kept on {', '.join(dropped)}."))
    elif start_limits and not stated_limits:
        description = stored_limits.describe_inherited(config.limits_of(table))
        print_notice(f"{description} To train without them, add --no-limits.")
    return table
