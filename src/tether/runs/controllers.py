"""Opens whatever the user gives as something that acts."""

import json
import os
from pathlib import Path
from typing import Any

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

# From this version of its file on, a policy takes raw observations, whatever it was trained behind.
_FIRST_RAW_VERSION = 3


class OnnxFile(OnnxModel):
    """An ONNX model, with its `evidence` if Tether exported it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        model = import_extra("onnx", "onnx").load(path, format="protobuf", load_external_data=False)
        stored = {entry.key: entry.value for entry in model.metadata_props}.get("tether")
        with reporting_damage(f"the evidence in {path} is damaged ({{why}}). Export the policy again."):
            export_metadata = json.loads(stored) if stored else {}
            self.evidence = Evidence.read(export_metadata) if export_metadata else None
            self._weights = str(export_metadata.get("weights"))

    def digest(self) -> str:
        """That of the policy that was exported."""
        return self._weights


def _split(given: str | os.PathLike) -> tuple[Path, str]:
    """The file, and the name within it if it is Python's."""
    file, _, name = os.fspath(given).rpartition(":")
    return (Path(file).expanduser(), name) if file.endswith(".py") else (Path(given).expanduser(), "")


def anchored(given: Any) -> Any:
    """A path as text that leads to the same place from any working folder."""
    if not isinstance(given, str | os.PathLike):
        return given
    file, name = _split(given)
    return f"{file.absolute()}:{name}" if name else str(file.absolute())


def file_of(given: Any) -> Path | None:
    """The one that it is read from, if any."""
    file = _split(given)[0] if isinstance(given, str) else None
    return file / policy_file.NAME if file and file.is_dir() else file


def python_file(given: Any) -> Path | None:
    """The one that opening it would import."""
    file, name = _split(given) if isinstance(given, str) else (None, "")
    return file if name else None


def open_controller(given: Any, encoder: Any = None) -> Policy | ExternalController:
    """Text is the path of a run, a policy file or an ONNX model, or is `file.py:Name`."""
    if not isinstance(given, str | os.PathLike):
        return given if isinstance(given, Policy | ExternalController) else ExternalController(given)
    file, name = _split(given)
    suffix = file.suffix.lower() * (not file.is_dir())
    if suffix == ".py" and not name:
        raise TetherError(f"name the class or function in that file too, as in {given}:MyController.")
    if suffix in (".zip", ".pkl", ".pt", ".pth"):
        raise TetherError(
            f"opening {file} would run code from it. Load it yourself and pass the model, or write a Python file "
            f'with, say, model = PPO.load("{file.name}") and give that as control.py:model.'
        )
    if suffix not in (".py", ".onnx"):
        return policy_file.load(file, encoder=encoder)
    if not file.is_file():
        close = did_you_mean(file.name, (path.name for path in file.parent.glob(f"*{suffix}")))
        raise TetherError(f"there is no file {file}.{close}")
    return _imported(file.resolve(), name) if name else OnnxFile(file)


def _imported(file: Path, name: str) -> ExternalController:
    PROJECTS.forget_if_edited(file)
    with working_folder.kept(), importing(str(file)), command_line([str(file)], f"importing {file}"):
        module = PROJECTS.imported(project_of(file, file.stat().st_mtime), file)
    if not hasattr(module, name):
        raise TetherError(f"{file} has nothing named {name}.{did_you_mean(name, vars(module))}")
    found = getattr(module, name)
    return ExternalController(found, name)


def as_contender(
    controller: Policy | ExternalController, environment: Environment, sample: bool | None = None
) -> Contender:
    """Refuses one that does not fit the environment."""
    sample = controller.samples if sample is None else sample
    if isinstance(controller, ExternalController):
        controller.check(environment, sample)
        return Contender(controller, sample, controller.title)
    require_match(controller.spaces, environment.spaces, environment.name, controller.network.critic_only)
    require_raw_observations(controller.path, environment)
    return Contender(controller.controller, sample, "the other policy")


def require_raw_observations(path: Path | None, environment: Environment) -> None:
    """Refuses a stored policy that may expect what a normaliser shows, since the environment is read beneath it."""
    normalisers = [type(wrapper).__name__ for wrapper in environment.normalisers if normalises_observations(wrapper)]
    version = policy_file.version_of(path) if path and normalisers else None
    if version is not None and version < _FIRST_RAW_VERSION:
        raise TetherError(
            f"{path} is from a release of Tether that trained on what {normalisers[0]} shows, and this one reads the "
            f"environment beneath that. If the policy was trained behind {normalisers[0]}, give tether.load(path).act "
            "as the controller, to evaluate or as start_from. If not, remove the wrapper."
        )
