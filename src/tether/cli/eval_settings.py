"""Works out the environment, the limits and the options of `tether eval`.

They come from four places. Each of these overrides the one before it: the controller's own file, the run's folder, the
`--config` file, and the flags.
"""

import warnings
from pathlib import Path
from typing import Any

from tether.cli import settings_file
from tether.cli.flags import merge_flags
from tether.envs.source import Source
from tether.errors import TetherError
from tether.policy.policy import Policy
from tether.runs import guarding, stored_limits
from tether.runs.evaluate import EvaluationOptions
from tether.runs.import_notices import announce_imports
from tether.runs.terminal import escaped, print_notice
from tether.storage import config, policy_file, text_arguments
from tether.storage.evidence import Evidence
from tether.storage.folder import require_run


def gather_settings(flags: dict[str, Any], controller: Any) -> dict[str, Any]:
    """Return the settings with which to evaluate an opened controller, as a dict in the form of a settings file."""
    from_file = settings_file.pop_config_flag(flags, EvaluationOptions)
    run = _find_run(flags)
    from_run = _plant_of_run(run, flags, from_file) if run else {}
    # If the controller is the run's own policy, the run's settings already state its limits.
    is_runs_policy = run is not None and "controller" not in flags
    controller_limits = {} if is_runs_policy else stored_limits.entries_of(controller)

    table = from_run | from_file
    table["limits"] = controller_limits | config.limit_entries(from_run) | config.limit_entries(from_file)
    table["env_args"] = {**config.subtable(from_run, "env_args"), **config.subtable(from_file, "env_args")}
    if flags.get("render"):
        # Only Gymnasium's simulator, which is the default, can open a window.
        table.pop("simulator", None)
    table = merge_flags(table, flags)

    if "env" not in table:
        subject = "a policy file" if isinstance(controller, Policy) else "a controller"
        raise TetherError(f"{subject} alone does not say where to play it. Name an environment with --env or --config.")
    stored_limits.refuse_function_costs(
        {name: entry for name, entry in table["limits"].items() if name in controller_limits},
        'Give it as an expression with --cost "NAME=EXPR", or use tether.evaluate.',
    )
    config.refuse_objects(table, "Name them with --env file.py:Name and --cost NAME=EXPR, or use tether.evaluate.")
    if run:
        return table
    return _with_settings_from_training(table, stored_limits.evidence_of(controller))


def with_named_fallback(controller: Any, flags: dict[str, Any]) -> Any:
    """Give a guarded policy the controller that it hands over to: that of `--fallback`, or else that of its run."""
    needs_fallback = isinstance(controller, Policy) and controller.fallback
    given = flags.get("fallback")
    if given and not needs_fallback:
        raise TetherError("--fallback is only for a policy whose guard hands over to a controller of your own.")
    run = policy_file.run_of(controller.path) if needs_fallback and controller.path else None
    if run and not given:
        given = config.read(run / config.NAME).get("fallback")
        given = None if config.is_object(given) else given
        announce_imports(None, print_notice, [given])
    return guarding.with_fallback(controller, given) if given else controller


def _find_run(flags: dict[str, Any]) -> Path | None:
    """Return the run folder that RUN is or lies in, or None if RUN is a file on its own."""
    if "run" not in flags:
        return None
    if "controller" in flags:
        return require_run(flags["run"])
    return policy_file.run_of(Path(flags["run"]).expanduser())


def _plant_of_run(run: Path, flags: dict[str, Any], from_file: dict[str, Any]) -> dict[str, Any]:
    """Return the run's environment settings and limits. For another environment, only limits and time limit apply."""
    plant = settings_file.plant_settings(config.read(run / config.NAME, may_import="env" not in flags))
    named_env = flags.get("env", from_file.get("env"))
    if named_env is None:
        announce_imports(plant.get("env"), print_notice)
        return plant
    if stored_limits.is_same_environment(Source(plant.get("env")).name, named_env):
        return plant
    if plant.get("env_args"):
        argument_names = ", ".join(plant["env_args"])
        print_notice(escaped(f"this is another environment, so it is not given the run's {argument_names}"))
    return {name: plant[name] for name in ("limits", "max_episode_steps", "track") if name in plant}


def _with_settings_from_training(table: dict[str, Any], evidence: Evidence) -> dict[str, Any]:
    """Add the time limit that a policy's file states and, if the environment is the same, its arguments too."""
    missing = stored_limits.missing_arguments(evidence, table["env"], table["env_args"])
    withheld_names = [name for name, value in missing.items() if text_arguments.is_withheld(value)]
    restored = {name: value for name, value in missing.items() if name not in withheld_names}
    env_args = {name: config.storable_argument(text_arguments.restored(value)) for name, value in restored.items()}
    table = table | {"env_args": env_args | table["env_args"]}

    time_limit = stored_limits.time_limit_of(evidence)
    if time_limit and "max_episode_steps" not in table and "max_episode_steps" not in table["env_args"]:
        table["max_episode_steps"] = time_limit
        restored["max_episode_steps"] = time_limit
    if restored:
        print_notice(escaped(f"as in the policy's training: {stored_limits.describe_arguments(restored)}"))

    if withheld_names:
        problem = f"the policy was trained with a value for {', '.join(withheld_names)} that its file does not hold."
        advice = "To evaluate it on the same plant, give that with --env-arg or --config."
        if table["limits"]:
            raise TetherError(f"{problem} {advice}")
        warnings.warn(f"{problem} The environment's default is used. {advice}", stacklevel=1)
    return table
