"""What editors and type checkers see of the package."""

import inspect
import itertools
import re
import subprocess
import sys

import pytest

import tether
from tether import settings
from tether.runs.evaluate import EvaluationOptions
from tether.runs.interactive import InteractiveOptions
from tether.training.cluster import Membership
from tether.training.plan import Options

PROGRAM = """
import tether

def status(run: tether.Run) -> str:
    assert run.evaluation
    verdict: tether.Verdict = run.evaluation.verdicts["heat"]
    return verdict.status

limits = [tether.Limit("heat", at_most=25)]
run = tether.train("Boiler-v0", tether.TRPO(max_kl=0.01), limits=limits, enforce=tether.CPO(), steps="1M")
policy: tether.Policy = tether.load("run")
evaluation: tether.Evaluation = tether.evaluate(policy, "Boiler-v0", episodes=3)
interface: tether.Interface = tether.export(tether.resume("run", steps=10).policy, "policy.onnx")
tether.train("Boiler-v0", stepz=1)  # wrong
tether.train("Boiler-v0", seed=0.5)  # wrong
tether.train("Boiler-v0", device="tpu")  # wrong
tether.train("Boiler-v0", tether.PID())  # wrong
tether.resume("run", seed=1)  # wrong
tether.PPO(epochz=3)  # wrong
tether.trian("Boiler-v0")  # wrong
run.polcy  # wrong
evaluation.mean_return + ""  # wrong
"""


@pytest.mark.slow
def test_a_type_checker_finds_the_mistakes_in_a_program_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    found = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    reported_lines = {int(number) for number in re.findall(r"^program.py:(\d+): error", found.stdout, re.M)}
    wrong_lines = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}
    assert reported_lines == wrong_lines, found.stdout


@pytest.mark.parametrize(
    ("function", "record"),
    [
        ("train", Options),
        ("evaluate", EvaluationOptions),
        *itertools.product(["train", "resume"], [Membership, InteractiveOptions]),
    ],
)
def test_a_signature_shows_each_declared_setting_with_its_default(function, record):
    parameters = inspect.signature(getattr(tether, function)).parameters
    # The default number of steps depends on the algorithm, so `train` must be able to tell that none was given.
    declared = settings.values(record()) | ({"steps": None} if record is Options else {})
    assert {name: parameters[name].default for name in settings.fields(record)} == declared


@pytest.mark.parametrize("name", ["train", "resume", "evaluate"])
def test_the_docstring_of_a_public_function_explains_every_argument(name):
    function = getattr(tether, name)
    documented = re.findall(r"^    \**(\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= set(documented)


def test_importing_the_package_imports_no_jax_and_every_name_is_there():
    script = """
import sys, tether
assert "jax" not in sys.modules
from tether import *
import tether.exporting.c_file
assert callable(tether.export) and all(callable(globals()[name]) for name in tether.__all__)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
