"""Opens a controller in any form that the user may give: an object, a run, a policy file, ONNX or `file.py:Name`."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from tether.envs import working_folder
from tether.envs.adapters.normalisers import normalises_observations
from tether.envs.environment import Environment
from tether.envs.gymnasium_spaces import require_match
from tether.envs.importing import PROJECTS, command_line, importing, project_of
from tether.errors import TetherError, did_you_mean, import_extra
from tether.evaluation.evaluation import Contender
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.external.onnx_model import OnnxModel
from tether.policy.policy import Policy
from tether.storage import policy_file
from tether.storage.evidence import Evidence
from tether.storage.files import reporting_damage

# From this version of the policy file on, a policy takes raw observations, even if its environment was wrapped in a
# normaliser for training.
_FIRST_RAW_VERSION = 3
# Files of these kinds hold pickles, and loading a pickle can run any code.
_PICKLE_SUFFIXES = (".zip", ".pkl", ".pt", ".pth")


class OnnxFile(OnnxModel):
    """An ONNX model from a file. `evidence` holds its limits and verdicts, or is None unless Tether exported it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        model = import_extra("onnx", "onnx").load(path, format="protobuf", load_external_data=False)
        metadata_json = {entry.key: entry.value for entry in model.metadata_props}.get("tether")
        with reporting_damage(f"the evidence in {path} is damaged ({{why}}). Export the policy again."):
            metadata = json.loads(metadata_json) if metadata_json else {}
            self.evidence = Evidence.read(metadata) if metadata else None
            self._weights_digest = str(metadata.get("weights"))

    def digest(self) -> str:
        return self._weights_digest


class _Location(NamedTuple):
    file: Path
    name: str = ""  # of the class or function, if the file is Python


def _parse_location(given: str | os.PathLike) -> _Location:
    file, _, name = os.fspath(given).rpartition(":")
    if file.endswith(".py"):
        return _Location(file=Path(file).expanduser(), name=name)
    return _Location(file=Path(given).expanduser())


def with_absolute_path(given: Any) -> Any:
    """Return a controller's path as absolute text, which is valid in any working folder. An object is unchanged."""
    if not isinstance(given, str | os.PathLike):
        return given
    location = _parse_location(given)
    file = location.file.absolute()
    return f"{file}:{location.name}" if location.name else str(file)


def file_of(given: Any) -> Path | None:
    """Return the file that a controller is read from, or None if the controller is not given as text."""
    if not isinstance(given, str):
        return None
    path = _parse_location(given).file
    return path / policy_file.NAME if path.is_dir() else path


def python_file(given: Any) -> Path | None:
    """Return the Python file that opening this controller would import, or None if it would import nothing."""
    if not isinstance(given, str):
        return None
    location = _parse_location(given)
    return location.file if location.name else None


def open_controller(given: Any, encoder: Any = None) -> Policy | ExternalController:
    """Load the controller that a path names, or wrap a function or an object that the user wrote."""
    if isinstance(given, Policy | ExternalController):
        return given
    if not isinstance(given, str | os.PathLike):
        return ExternalController(given)

    location = _parse_location(given)
    file = location.file
    suffix = "" if file.is_dir() else file.suffix.lower()
    if suffix == ".py" and not location.name:
        raise TetherError(f"name the class or function in that file too, as in {given}:MyController.")
    if suffix in _PICKLE_SUFFIXES:
        raise TetherError(
            f"opening {file} would run code from it. Load it yourself and pass the model, or write a Python file "
            f'with, say, model = PPO.load("{file.name}") and give that as control.py:model.'
        )
    if suffix not in (".py", ".onnx"):
        return policy_file.read(file, encoder)
    if location.name:
        return ExternalController(imported_object(given), location.name)
    _require_file(file)
    return OnnxFile(file)


def _require_file(file: Path) -> None:
    if not file.is_file():
        hint = did_you_mean(file.name, (path.name for path in file.parent.glob(f"*{file.suffix.lower()}")))
        raise TetherError(f"there is no file {file}.{hint}")


def imported_object(given: str | os.PathLike) -> Any:
    """Import the class, function or object that `file.py:Name` names."""
    file, name = _parse_location(given)
    if not name:
        raise TetherError(f"name a Python file and the controller in it, as in control.py:PID, not {given}.")
    _require_file(file)
    file = file.resolve()
    PROJECTS.forget_if_edited(file)
    with working_folder.restoring(), importing(str(file)), command_line([str(file)], f"importing {file}"):
        module = PROJECTS.imported(project_of(file, file.stat().st_mtime), file)
    if not hasattr(module, name):
        raise TetherError(f"{file} has nothing named {name}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def as_contender(
    controller: Policy | ExternalController, environment: Environment, sample: bool | None = None
) -> Contender:
    """Check that an opened controller fits the environment, and pair it with its name and whether it samples."""
    if sample is None:
        sample = controller.samples
    if isinstance(controller, ExternalController):
        controller.check(environment, sample)
        return Contender(controller=controller, sample=sample, name=controller.title)
    require_match(controller.spaces, environment.spaces, environment.name, controller.network.critic_only)
    require_raw_observations(controller.path, environment)
    return Contender(controller=controller.controller, sample=sample, name="the other policy")


def require_raw_observations(path: Path | None, environment: Environment) -> None:
    """Refuse an old policy file that may expect normalised observations, because Tether bypasses such wrappers."""
    normalisers = [type(wrapper).__name__ for wrapper in environment.normalisers if normalises_observations(wrapper)]
    if not path or not normalisers:
        return
    version = policy_file.version_of(path)
    if version is not None and version < _FIRST_RAW_VERSION:
        wrapper_name = normalisers[0]
        raise TetherError(
            f"{path} is from a release of Tether that trained on the output of {wrapper_name}, and this release "
            f"bypasses that wrapper. If the policy was trained behind {wrapper_name}, give tether.load(path).act "
            "as the controller, to evaluate or as start_from. If not, remove the wrapper."
        )
