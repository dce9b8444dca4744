"""Wraps a policy's C as a co-simulation FMU of FMI 2.0, and checks that against the policy with FMPy."""

import contextlib
import dataclasses
import io
import json
import subprocess
import tempfile
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

import tether
from tether.errors import RunFailed, TetherError, import_extra
from tether.exporting import c_export, c_file, c_runner, c_text
from tether.exporting.agreement import Arrays, require_agreement
from tether.exporting.interface import Interface, Port
from tether.exporting.metadata import Metadata
from tether.policy.policy import Policy
from tether.spaces import Leaf
from tether.storage.outputs import FileKind

_EVIDENCE = "resources/tether-evidence.json"
# A zip file begins with the header of its first entry, whose name comes after 30 bytes.
KIND = FileKind("a policy's FMU", rb"PK\x03\x04[\x00-\xff]{26}" + _EVIDENCE.encode())


class _Variable(NamedTuple):
    name: str
    unit: str
    start: float  # of an input
    bounds: tuple[float, float]  # of an output


def build_file(policy: Policy, metadata: Metadata, file: Path) -> tuple[Interface, dict[Path, bytes]]:
    """Returns the FMU's interface, and its content by its path."""
    fmpy = import_extra("fmpy", "fmu")
    interface = Interface.of(policy)
    if interface.mask or interface.noise:
        raise TetherError("an FMU is written only for a policy that acts deterministically and takes no mask. Use C.")
    if policy.network.guard and not policy.network.fallback:
        raise TetherError("an FMU cannot call a fallback of your own. Give the guard an expression for it, or use C.")
    program = c_file.CFile(policy, interface, c_text.identifier(file.stem))
    # In C, the continuous actions come before the discrete ones.
    actions = sorted(zip(policy.spaces.actions.leaves, interface.actions, strict=True), key=lambda pair: pair[0].kind)
    outputs = _variables([leaf for leaf, _ in actions], "action", taken=[])
    observed = [policy.spaces.observation[index] for index in interface.observations]
    inputs = _variables(observed, "observation", taken=[output.name for output in outputs])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        compiler = c_runner.compiler(folder)
        if not compiler:
            warnings.warn(f"the FMU has only source code, and {c_export.NOT_CHECKED}.", stacklevel=4)
            metadata = metadata._replace(lines=[*metadata.lines, f"WARNING: {c_export.NOT_CHECKED}."])
        entries = _text_entries(policy, metadata, program, inputs, outputs)
        if compiler:
            library = f"binaries/{fmpy.platform}/{program.name}{fmpy.sharedLibraryExtension}"
            entries[library] = _compiled(entries, compiler, Path(fmpy.__path__[0], "c-code"), folder)
        content = _zipped(entries)
        if compiler:
            (folder / "policy.fmu").write_bytes(content)
            runner = _Runner(
                folder, c_runner.Runner(program, compiler, folder), interface, [port for _, port in actions]
            )
            with contextlib.closing(runner):
                require_agreement(policy, interface, runner, "the FMU")

    spaces = policy.spaces
    period = f"every {spaces.time_step:g} {spaces.time_unit}".strip() if spaces.time_step else "at each step"
    summary = [f"input   {_label(each)}" for each in inputs] + [f"output  {_label(each)}" for each in outputs]
    summary.append(f"It acts {period}." + (f" Its binary is for {fmpy.platform}." if compiler else ""))
    return dataclasses.replace(interface, checked_by="FMPy" if compiler else "", summary=tuple(summary)), {
        file: content
    }


def _label(variable: _Variable) -> str:
    return f"{variable.name} ({variable.unit})" if variable.unit else variable.name


def _printable(text: str) -> str:
    """XML cannot hold most control characters, even as escapes."""
    return "".join(letter if letter.isprintable() else "_" for letter in text)


def _variables(leaves: list[Leaf], root: str, taken: list[str]) -> list[_Variable]:
    """A variable for each entry. An actuator's position may be observed too, and then its name is `taken`."""
    variables: list[_Variable] = []
    for leaf in leaves:
        lows, highs = (bound.ravel().tolist() for bound in leaf.bounds)
        for name, unit, low, high in zip(
            leaf.entry_names(root), leaf.units or [""] * leaf.size, lows, highs, strict=True
        ):
            name = _printable(name)
            while name in taken or any(name == earlier.name for earlier in variables):
                name += "_measured"
            variables.append(_Variable(name, _printable(unit), start=min(max(0.0, low), high), bounds=(low, high)))
    return variables


def _text_entries(
    policy: Policy, metadata: Metadata, program: c_file.CFile, inputs: list[_Variable], outputs: list[_Variable]
) -> dict[str, bytes]:
    evidence = json.dumps(metadata.as_json, indent=2, allow_nan=False)
    guid = f"{{{uuid.uuid5(uuid.NAMESPACE_OID, repr([program.name, evidence, inputs, outputs]))}}}"
    wrapper = program.text("fmu.c", inputs=inputs, outputs=outputs, guid=guid, memory_size=policy.memory.size)
    source = program.text("policy.c", c_export.opening_comment(metadata.lines), metadata.as_json)
    return {
        _EVIDENCE: evidence.encode(),
        "modelDescription.xml": _model_description(policy, metadata, program.name, guid, inputs, outputs),
        "sources/fmu.c": wrapper.encode("ascii"),
        "sources/policy.c": source.encode("ascii"),
    }


def _model_description(
    policy: Policy, metadata: Metadata, name: str, guid: str, inputs: list[_Variable], outputs: list[_Variable]
) -> bytes:
    add = ElementTree.SubElement
    root = ElementTree.Element(
        "fmiModelDescription",
        fmiVersion="2.0",
        modelName=name,
        guid=guid,
        description=_printable(" ".join(metadata.lines)),
        generationTool=f"Tether {tether.__version__}",
        variableNamingConvention="flat",
    )
    interface = add(
        root,
        "CoSimulation",
        modelIdentifier=name,
        canHandleVariableCommunicationStepSize="true",
        canNotUseMemoryManagementFunctions="true",
    )
    add(add(interface, "SourceFiles"), "File", name="fmu.c")
    units = dict.fromkeys(variable.unit for variable in (*inputs, *outputs) if variable.unit)
    if units:
        add(root, "UnitDefinitions").extend(ElementTree.Element("Unit", name=unit) for unit in units)
    if policy.spaces.time_step:
        add(root, "DefaultExperiment", startTime="0", stepSize=repr(policy.spaces.time_step))

    variables = add(root, "ModelVariables")
    for reference, variable in enumerate((*inputs, *outputs)):
        causality = "input" if reference < len(inputs) else "output"
        element = add(
            variables, "ScalarVariable", name=variable.name, valueReference=str(reference), causality=causality
        )
        numbers = (
            {"start": variable.start}
            if causality == "input"
            else dict(zip(("min", "max"), variable.bounds, strict=True))
        )
        attributes = {key: repr(number) for key, number in numbers.items() if np.isfinite(number)}
        add(element, "Real", attributes | ({"unit": variable.unit} if variable.unit else {}))

    structure = add(root, "ModelStructure")
    # An index counts the variables from 1.
    indices = range(1 + len(inputs), 1 + len(inputs) + len(outputs))
    for tag in ("Outputs", "InitialUnknowns"):
        add(structure, tag).extend(ElementTree.Element("Unknown", index=str(index)) for index in indices)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="UTF-8", xml_declaration=True)


def _compiled(entries: dict[str, bytes], compiler: list[str], headers: Path, folder: Path) -> bytes:
    for name in ("fmu.c", "policy.c"):
        (folder / name).write_bytes(entries[f"sources/{name}"])
    flags = ["-std=c99", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{headers}"]
    result = subprocess.run([*compiler, *flags, "-o", "library", "fmu.c", "-lm"], cwd=folder, capture_output=True)
    if result.returncode:
        raise RunFailed(
            f"the FMU does not compile, so it was not written: {result.stderr.decode(errors='replace'):.1000}"
        )
    return (folder / "library").read_bytes()


def _zipped(entries: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in entries.items():
            # A bare entry has a fixed date, so the same policy gives the same file.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


class _Runner:
    """Runs an instance of the FMU for each episode of a batch. The FMU hides its memory, so the C supplies that."""

    def __init__(self, folder: Path, c_program: c_runner.Runner, interface: Interface, outputs: list[Port]) -> None:
        self._fmpy = import_extra("fmpy", "fmu")
        self._description = self._fmpy.read_model_description(folder / "policy.fmu")
        self._unzipped = self._fmpy.extract(folder / "policy.fmu", folder / "unzipped")
        self._c_program = c_program
        self._inputs = list(interface.observations.values())
        self._outputs = outputs
        self._instances: list[Any] = []

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = np.hstack([inputs[port.name].reshape(-1, port.size) for port in self._inputs]).astype(float)
        # Each batch of episodes has another size.
        if len(rows) != len(self._instances):
            self._start(len(rows))
        experiment = self._description.defaultExperiment
        period = float(experiment.stepSize) if experiment else 1.0
        references = range(len(self._description.modelVariables))
        results = []
        for instance, row in zip(self._instances, rows, strict=True):
            instance.setReal(references[: len(row)], row)
            instance.doStep(self._steps * period, period)
            results.append(instance.getReal(references[len(row) :]))
        self._steps += 1
        parts = np.split(np.array(results), np.cumsum([port.size for port in self._outputs])[:-1], axis=1)
        actions = {port.name: part.reshape(-1, *port.shape) for port, part in zip(self._outputs, parts, strict=True)}
        return self._c_program(inputs) | actions

    def _start(self, count: int) -> None:
        self.close()
        self._steps = 0
        self._instances = [self._fmpy.instantiate_fmu(self._unzipped, self._description) for _ in range(count)]
        for instance in self._instances:
            instance.setupExperiment(startTime=0.0)
            instance.enterInitializationMode()
            instance.exitInitializationMode()

    def close(self) -> None:
        while self._instances:
            self._instances.pop().freeInstance()
