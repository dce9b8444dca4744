"""Exported C acts as the network does, compiles without warnings, and never turns the user's text into code."""

import ctypes
import dataclasses
import itertools
import json
import re
import shutil
import subprocess
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from policies import CASES, TORQUES, VECTOR, make, pixels, with_head
from scipy import stats
from traced_functions import FUNCTIONS

import tether
from benchmarks.cortex_m4 import COMPILER as CORTEX_M4
from tether.errors import RunFailed
from tether.exporting import c_file, c_statements, traced_step
from tether.policy.pipeline import Stage
from tether.policy.policy import Policy
from tether.storage import policy_file
from tether.storage.evidence import Evidence

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

STRICT_FLAGS = (
    "-std=c99",
    "-Wall",
    "-Wextra",
    "-pedantic",
    "-Wshadow",
    "-Wdouble-promotion",
    "-Wmissing-prototypes",
    "-Werror",
)
C_CASES = {name: case for name, case in CASES.items() if name != "every image"} | {
    "a mask within": (Dict(x=VECTOR, action_mask=MultiBinary(5)), MultiDiscrete([2, 3]), {}),
    "a hidden key, large values": (
        Dict(secret=pixels(8, 8), x=Discrete(3, start=10**6)),
        Discrete(2, start=-(10**9)),
        {"critic_only": ("secret",), "normalise_observations": False},
    ),
}


def compile_and_load(file, *flags):
    subprocess.run(["cc", *STRICT_FLAGS, "-O2", *flags, "-c", "-fPIC", file, "-o", file.with_suffix(".o")], check=True)
    subprocess.run(["cc", "-shared", file.with_suffix(".o"), "-o", file.with_suffix(".so"), "-lm"], check=True)
    return ctypes.CDLL(str(file.with_suffix(".so")))


step_in_jax = eqx.filter_jit(traced_step.outputs)

C_TYPES = {"float": np.float32, "unsigned char": np.uint8, "int": np.intc, "long": ctypes.c_long}
# The statuses that the exported function returns for a bad input.
NOT_FINITE = 1
OUTSIDE_SPACE = 2
NO_LEGAL_ACTION = 3


def call(function, *arrays):
    return function(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays))


def allocate_arguments(header, function_name):
    """An array of zeros for each parameter of the function, with the type and the size that the header declares."""
    parameters = re.search(rf"int {function_name}\((.*)\);", header)[1]
    arrays = {}
    for c_type, name in re.findall(r"(?:const )?(\w[\w ]*) \*(\w+)", parameters):
        size = int(re.search(rf"P_{name.upper()}_SIZE (\d+)", header)[1])
        arrays[name] = np.zeros(size, C_TYPES[c_type])
    return arrays


def assert_needs_only_basic_functions_on_a_microcontroller(file):
    object_file = file.with_name("arm.o")
    subprocess.run([*CORTEX_M4, *STRICT_FLAGS, "-Os", "-c", file, "-o", object_file], check=True)
    # Each line of the output is `U name`.
    undefined = subprocess.check_output(["arm-none-eabi-nm", "-u", object_file], text=True).split()[1::2]
    assert all(re.fullmatch(r"(tanh|exp|expm1|erf|log|cos|sqrt|rint|floor)f|mem(set|cpy)", name) for name in undefined)


@pytest.mark.parametrize("case", C_CASES)
def test_the_c_function_acts_as_the_network_does(case, tmp_path):
    observation_space, action_space, settings = C_CASES[case]
    policy = make(observation_space, action_space, **settings)
    spaces = policy.spaces
    file = tmp_path / "p.c"
    tether.export(policy, file)
    header = (tmp_path / "p.h").read_text()
    function_name = "p_act_on_noise" if policy.samples else "p_act"
    step_in_c = getattr(compile_and_load(file), function_name)
    arguments = allocate_arguments(header, function_name)

    rng = np.random.default_rng(1)
    observation_space.seed(1)
    memory = policy.memory
    for _ in range(6):
        observation = observation_space.sample()
        mask = np.concatenate([rng.permutation(n) <= rng.integers(n) for n in spaces.actions.choices or [1]])
        if spaces.mask_leaves:
            observation["action_mask"] = mask.astype(np.int8)
        leaves = policy.controller.visible_leaves
        parts = tuple(leaf.pick(observation).astype(leaf.stored) if leaf else None for leaf in leaves)
        noise = rng.standard_normal(spaces.actions.noise_size, np.float32) if policy.samples else None

        flat_observation = np.concatenate([part.ravel() for part in parts if part is not None])
        for name, values in {"observation": flat_observation, "mask": mask, "noise": noise}.items():
            if name in arguments:
                arguments[name][:] = values
        assert call(step_in_c, *arguments.values()) == 0

        inputs = traced_step.Inputs(parts=parts, mask=mask if spaces.masked else None, memory=memory, noise=noise)
        *action_parts, memory = map(np.asarray, step_in_jax(policy.controller, inputs))
        # C has one array for all the continuous actions, and then one for all the discrete actions.
        by_kind = sorted(zip(spaces.actions.leaves, action_parts, strict=True), key=lambda pair: pair[0].kind)
        expected = np.concatenate([part.ravel() for _, part in by_kind])
        actual = np.concatenate([arguments[name] for name in ("action", "choice") if name in arguments])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
        np.testing.assert_allclose(arguments.get("memory", []), memory, atol=1e-4)

    assert set(re.findall(r"#include (.*)", file.read_text() + header)) == {"<math.h>"}
    if shutil.which(CORTEX_M4[0]):
        assert_needs_only_basic_functions_on_a_microcontroller(file)


@pytest.mark.parametrize("flags", [(), ("-ffast-math",)], ids=["plain", "fast maths"])
def test_a_bad_input_is_an_error_and_changes_nothing(flags, tmp_path):
    policy = make(Dict(a=VECTOR, b=Discrete(3)), Discrete(3), masked=True, memory=2, normalise_observations=False)
    tether.export(policy, tmp_path / "p.c")
    act = compile_and_load(tmp_path / "p.c", *flags).p_act
    good_observation = [0, 0, 0, 0, 2]
    good_mask = [0, 1, 0]
    bad_inputs = [
        ([np.nan, 0, 0, 0, 2], good_mask, NOT_FINITE),
        ([0, 0, 0, np.inf, 2], good_mask, NOT_FINITE),
        ([0, 0, 0, 0, -np.inf], good_mask, NOT_FINITE),
        ([3e38, -3e38, 3e38, 3e38, 2], good_mask, NOT_FINITE),
        ([0, 0, 0, 0, 3], good_mask, OUTSIDE_SPACE),
        ([0, 0, 0, 0, -1], good_mask, OUTSIDE_SPACE),
        ([0, 0, 0, 0, 0.5], good_mask, OUTSIDE_SPACE),
        (good_observation, [0, 0, 0], NO_LEGAL_ACTION),
    ]
    memory = np.float32([0.25, 0.5])
    action = np.intc([77])
    for observation, mask, status in bad_inputs:
        assert call(act, np.float32(observation), np.uint8(mask), memory, action) == status
        assert memory.tolist() == [0.25, 0.5]
        assert action.tolist() == [77]
    assert call(act, np.float32(good_observation), np.uint8(good_mask), np.float32([np.nan, 0]), action) == NOT_FINITE
    assert call(act, np.float32(good_observation), np.uint8(good_mask), memory, action) == 0
    assert action[0] == 1


def test_an_action_stays_inside_bounds_that_a_float_cannot_hold(tmp_path):
    actions = Box(np.array([-0.1, 0.1]), np.array([0.1, 0.1]), dtype=np.float64)
    tether.export(with_head(make(VECTOR, actions, hidden=()), 1, [0, 0]), tmp_path / "p.c")
    act = compile_and_load(tmp_path / "p.c").p_act
    action = np.zeros(2, np.float32)
    for sign in (-1, 1):
        call(act, np.full(4, sign * 1e6, np.float32), action)
        assert 0.1 - 1e-7 < sign * float(action[0]) <= 0.1 and action[1] == np.float32(0.1)


def test_a_policy_that_samples_has_the_same_signature_and_draws_from_its_distribution(tmp_path):
    policy = with_head(make(VECTOR, Box(-np.inf, np.inf, (2,))), 0, [1, -1])
    tether.export(Policy(policy.controller, policy.spaces, policy.network, True), tmp_path / "policy.c")
    assert "int policy_act(const float *observation, float *action);" in (tmp_path / "policy.h").read_text()
    library = compile_and_load(tmp_path / "policy.c")
    actions = np.zeros((3, 4000, 2), np.float32)  # [seed, step, entry]
    for seed, rows in zip((0, 1, 0), actions, strict=True):
        library.policy_seed(ctypes.c_ulong(seed))
        assert not any(call(library.policy_act, np.zeros(4, np.float32), row) for row in rows)
    assert (actions[0] == actions[2]).all() and not (actions[0] == actions[1]).any()
    standardised = (actions[0] - [1, -1]) / np.asarray(policy.controller.actor.std)
    assert stats.kstest(standardised.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(standardised.T)[0, 1]) < 0.05


@pytest.mark.parametrize(("stem", "name"), [("2 dof-arm", "policy_2_dof_arm"), ("模型", "policy"), ("int", "int")])
def test_users_names_stay_text(stem, name, tmp_path):
    awkward = '*/ int oops; /* "\\\n#error é ??/\n%s\x7f\\'
    policy = make(Dict({awkward: VECTOR}), Dict({awkward: TORQUES}))
    evidence = Evidence({awkward + str(i): {"demand": awkward} for i in range(60)}, {"name": awkward})
    with pytest.warns(UserWarning, match="not shown to keep"):
        tether.export(Policy(policy.controller, policy.spaces, policy.network, False, evidence), tmp_path / f"{stem}.c")
    library = compile_and_load(tmp_path / f"{stem}.c")
    assert hasattr(library, f"{name}_act") and not hasattr(library, "oops")
    # The evidence is an array of strings that ends with a null pointer.
    pieces = iter((ctypes.c_char_p * 10**4).in_dll(library, f"{name}_evidence"))
    assert json.loads(b"".join(itertools.takewhile(bool, pieces)))["limits"] == evidence.limits


class IdentityEncoder(eqx.Module):
    def __call__(self, observation):
        return observation


@pytest.mark.parametrize(
    ("observations", "settings", "message"),
    [
        (Dict(camera=pixels(8, 8), x=VECTOR), {}, r"observation\['camera'\] is an image"),
        (VECTOR, {"encoder": IdentityEncoder()}, "your own encoder, IdentityEncoder"),
        (VECTOR, {"actions": Box(0, 2**31 - 1, (2,), np.int32)}, "action has whole numbers"),
        (Discrete(2, start=2**25), {}, "a float cannot tell apart"),
    ],
)
def test_what_c_cannot_express_is_refused_by_name(observations, settings, message, tmp_path):
    with pytest.raises(tether.TetherError, match=message):
        tether.export(make(observations, **settings), tmp_path / "p.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("wrong", "message"), [("(1.002f * tanhf({}))", "disagrees"), ("tanhf(", "does not compile")])
def test_wrong_code_is_caught_and_the_existing_files_are_kept(wrong, message, tmp_path, monkeypatch):
    tether.export(make(hidden=(3,)), tmp_path / "p.c")
    before = {file: file.read_text() for file in tmp_path.iterdir()}
    monkeypatch.setitem(c_statements._FLOAT_EXPRESSIONS, "tanh", wrong)
    with pytest.raises(RunFailed, match=message):
        tether.export(make(), tmp_path / "p.c")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == before


def test_a_header_is_not_replaced_without_its_source(tmp_path):
    tether.export(make(), tmp_path / "p.c")
    before = (tmp_path / "p.h").read_text()
    # A folder is in the way of the source's temporary file.
    (tmp_path / ".p.c.partial").mkdir()
    with pytest.raises(RunFailed, match="cannot write"):
        tether.export(make(hidden=(3,)), tmp_path / "p.c")
    assert (tmp_path / "p.h").read_text() == before


def test_the_command_says_whether_it_checked_and_keeps_the_users_own_files(tmp_path, monkeypatch, tether_command):
    monkeypatch.chdir(tmp_path)
    policy_file.save(make(), tmp_path / policy_file.NAME)
    # The programs of this cross-compiler do not run here, so export has to find another compiler.
    monkeypatch.setenv("CC", CORTEX_M4[0])
    status, output, _ = tether_command("export", ".", "--c", "p.c")
    assert status == 0 and re.search(r"agrees with policy.act(.|\n)*bytes of constants.*µs here", output)

    # Now no compiler can be found.
    monkeypatch.setenv("PATH", str(tmp_path))
    status, output, error = tether_command("export", ".", "--c", "p.c")
    assert status == 0 and "agrees" not in output and "NOT checked" in error
    assert "NOT checked" in (tmp_path / "p.c").read_text()

    (tmp_path / "motor.h").write_text("mine")
    (tmp_path / "main.c").write_text("mine")
    for name, message in ("motor.c", "would be lost"), ("main.c", "would be lost"), ("p.h", "End it in .c"):
        status, _, error = tether_command("export", ".", "--c", name)
        assert status == 2 and message in error
    assert (tmp_path / "motor.h").read_text() == "mine"


class Computing(Stage):
    """Replaces the action with a function of the weights and the observation, repeated or cut to its size."""

    weights: np.ndarray
    function: Callable = eqx.field(static=True)

    def __call__(self, step, memory):
        (observation,) = step.observation.parts
        result = jnp.resize(self.function(self.weights, observation).astype(float), step.action.shape)
        return step._replace(applied_action=result), memory


def exported_with_stage(function, file):
    policy = make(Box(-3, 3, (6,)), Box(-np.inf, np.inf, (36,)), hidden=())
    weights = np.random.default_rng(0).standard_normal((6, 6), np.float32)
    controller = dataclasses.replace(policy.controller, output_stages=(Computing(weights, function),))
    policy = Policy(controller, policy.spaces, policy.network)
    source = c_file.CFile(policy, tether.Interface.of(policy), "p")
    file.write_text(source.text("policy.c"))
    return compile_and_load(file).p_act, weights


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_c_of_an_added_stage_builds_cleanly_and_agrees_with_jax(name, tmp_path):
    step, weights = exported_with_stage(FUNCTIONS[name], tmp_path / "p.c")
    rows = np.random.default_rng(1).standard_normal((5, 6), np.float32)
    action = np.zeros(36, np.float32)
    for row, expected in zip(rows, jax.jit(jax.vmap(FUNCTIONS[name], (None, 0)))(weights, rows), strict=True):
        assert call(step, row, action) == 0
        np.testing.assert_allclose(action, np.resize(expected, 36), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_a_nan_that_a_stage_computes_is_an_error_and_is_not_clipped_away(order, tmp_path):
    step, _ = exported_with_stage(lambda w, x: jnp.minimum(*(x, jnp.sqrt(x))[::order]), tmp_path / "p.c")
    assert call(step, np.full(6, -1, np.float32), np.zeros(36, np.float32)) == 1
