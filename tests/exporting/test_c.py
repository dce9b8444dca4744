"""Exported C acts as the network does, is built cleanly, and keeps users' text as text."""

import ctypes
import json
import re
import shutil
import subprocess

import equinox as eqx
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from policies import CASES, TORQUES, VECTOR, make, pixels, with_head
from scipy import stats

import tether
from tether.errors import RunFailed
from tether.exporting import c_statements, traced_step
from tether.policy.policy import Policy
from tether.spaces import Observation
from tether.storage import policy_file
from tether.storage.evidence import Evidence

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

STRICT = (
    "-std=c99",
    "-Wall",
    "-Wextra",
    "-pedantic",
    "-Wshadow",
    "-Wdouble-promotion",
    "-Wmissing-prototypes",
    "-Werror",
)
CORTEX_M4 = "arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"
IN_C = {name: case for name, case in CASES.items() if name != "every image"} | {
    "a mask within": (Dict(x=VECTOR, action_mask=MultiBinary(5)), MultiDiscrete([2, 3]), {}),
    "a hidden key, large values": (
        Dict(secret=pixels(8, 8), x=Discrete(3, start=10**6)),
        Discrete(2, start=-(10**9)),
        {"critic_only": ("secret",), "normalise_observations": False},
    ),
}


def built(file, *flags):
    subprocess.run(["cc", *STRICT, "-O2", *flags, "-c", "-fPIC", file, "-o", file.with_suffix(".o")], check=True)
    subprocess.run(["cc", "-shared", file.with_suffix(".o"), "-o", file.with_suffix(".so"), "-lm"], check=True)
    return ctypes.CDLL(str(file.with_suffix(".so")))


in_jax = eqx.filter_jit(traced_step.outputs)


def call(function, *arrays):
    return function(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays))


@pytest.mark.parametrize("case", IN_C)
def test_it_acts_as_the_network_that_learned_does(case, tmp_path):
    observations, actions, settings = IN_C[case]
    policy, rng, file = make(observations, actions, **settings), np.random.default_rng(1), tmp_path / "p.c"
    tether.export(policy, file)
    spaces, header, function = policy.spaces, (tmp_path / "p.h").read_text(), "p_act" + "_on_noise" * policy.samples
    types = {"float": np.float32, "unsigned char": np.uint8, "int": np.intc, "long": ctypes.c_long}
    arrays = {
        name: np.zeros(int(re.search(rf"P_{name.upper()}_SIZE (\d+)", header)[1]), types[kind])
        for kind, name in re.findall(
            r"(?:const )?(\w[\w ]*) \*(\w+)", re.search(rf"int {function}\((.*)\);", header)[1]
        )
    }
    step, memory = getattr(built(file), function), policy.memory
    observations.seed(1)
    for _ in range(6):
        seen = observations.sample()
        mask = np.concatenate([rng.permutation(n) <= rng.integers(n) for n in spaces.actions.choices or [1]])
        if spaces.mask_leaves:
            seen["action_mask"] = mask.astype(np.int8)
        parts = tuple(leaf and leaf.pick(seen).astype(leaf.stored) for leaf in policy.controller.actor.visible_leaves)
        noise = rng.standard_normal(spaces.actions.noise_size, np.float32) if policy.samples else None
        fed = {"observation": np.concatenate([x.ravel() for x in parts if x is not None]), "mask": mask, "noise": noise}
        for name in fed.keys() & arrays.keys():
            arrays[name][:] = fed[name]
        assert call(step, *arrays.values()) == 0

        given = Observation(parts, mask if spaces.masked else None)
        *actions, memory = map(np.asarray, in_jax(policy.controller, traced_step.Inputs(*given, memory, noise)))
        expected = zip(spaces.actions.leaves, actions, strict=True)
        in_order = [part.ravel() for _, part in sorted(expected, key=lambda pair: pair[0].kind)]
        found = np.concatenate([arrays[name] for name in ("action", "choice") if name in arrays])
        np.testing.assert_allclose(found, np.concatenate(in_order), rtol=0, atol=1e-4)
        np.testing.assert_allclose(arrays.get("memory", []), memory, atol=1e-4)
    assert set(re.findall(r"#include (.*)", file.read_text() + header)) == {"<math.h>"}
    if shutil.which(CORTEX_M4[0]):
        subprocess.run([*CORTEX_M4, *STRICT, "-Os", "-c", file, "-o", tmp_path / "arm.o"], check=True)
        needed = subprocess.check_output(["arm-none-eabi-nm", "-u", tmp_path / "arm.o"], text=True).split()[1::2]
        assert all(re.fullmatch(r"(tanh|exp|expm1|erf|log|cos|sqrt|rint|floor)f|mem(set|cpy)", name) for name in needed)


@pytest.mark.parametrize("flags", [(), ("-ffast-math",)], ids=["plain", "fast maths"])
def test_a_bad_input_is_an_error_and_changes_nothing(flags, tmp_path):
    policy = make(Dict(a=VECTOR, b=Discrete(3)), Discrete(3), masked=True, memory=2, normalise_observations=False)
    tether.export(policy, tmp_path / "p.c")
    step, good = built(tmp_path / "p.c", *flags).p_act, np.float32([0, 0, 0, 0, 2])
    faults = [(0, np.nan, 1), (3, np.inf, 1), (4, -np.inf, 1), (slice(4), [3e38, -3e38, 3e38, 3e38], 1)]
    for place, value, status in [*faults, (4, 3, 2), (4, -1, 2), (4, 0.5, 2), (0, 0, 3)]:
        observation, memory, action = good.copy(), np.float32([0.25, 0.5]), np.intc([77])
        observation[place] = value
        assert call(step, observation, np.uint8([0, status != 3, 0]), memory, action) == status
        assert (memory.tolist(), action.tolist()) == ([0.25, 0.5], [77])
    assert call(step, good, np.uint8([0, 1, 0]), np.float32([np.nan, 0]), action) == 1
    assert call(step, good, np.uint8([0, 1, 0]), memory, action) == 0 and action[0] == 1


def test_an_action_stays_inside_bounds_that_a_float_cannot_hold(tmp_path):
    actions = Box(np.array([-0.1, 0.1]), np.array([0.1, 0.1]), dtype=np.float64)
    tether.export(with_head(make(VECTOR, actions, hidden=()), 1, [0, 0]), tmp_path / "p.c")
    step, action = built(tmp_path / "p.c").p_act, np.zeros(2, np.float32)
    for sign in (-1, 1):
        call(step, np.full(4, sign * 1e6, np.float32), action)
        assert 0.1 - 1e-7 < sign * float(action[0]) <= 0.1 and action[1] == np.float32(0.1)


def test_a_policy_that_samples_has_the_same_signature_and_draws_from_its_distribution(tmp_path):
    policy = with_head(make(VECTOR, Box(-np.inf, np.inf, (2,))), 0, [1, -1])
    tether.export(Policy(policy.controller, policy.spaces, policy.network, True), tmp_path / "policy.c")
    assert "int policy_act(const float *observation, float *action);" in (tmp_path / "policy.h").read_text()
    library, actions = built(tmp_path / "policy.c"), np.zeros((3, 4000, 2), np.float32)
    for seed, rows in zip((0, 1, 0), actions, strict=True):
        library.policy_seed(ctypes.c_ulong(seed))
        assert not any(call(library.policy_act, np.zeros(4, np.float32), row) for row in rows)
    assert (actions[0] == actions[2]).all() and not (actions[0] == actions[1]).any()
    standard = (actions[0] - [1, -1]) / np.asarray(policy.controller.actor.std)
    assert stats.kstest(standard.ravel(), "norm").pvalue > 0.01 and abs(np.corrcoef(standard.T)[0, 1]) < 0.05


@pytest.mark.parametrize(("stem", "name"), [("2 dof-arm", "policy_2_dof_arm"), ("模型", "policy"), ("int", "int")])
def test_users_names_stay_text(stem, name, tmp_path):
    nasty = '*/ int oops; /* "\\\n#error é ??/\n%s\x7f\\'
    policy = make(Dict({nasty: VECTOR}), Dict({nasty: TORQUES}))
    evidence = Evidence({nasty + str(i): {"demand": nasty} for i in range(60)}, {"name": nasty})
    with pytest.warns(UserWarning, match="not shown to keep"):
        tether.export(Policy(policy.controller, policy.spaces, policy.network, False, evidence), tmp_path / f"{stem}.c")
    library = built(tmp_path / f"{stem}.c")
    assert hasattr(library, f"{name}_act") and not hasattr(library, "oops")
    pieces = iter((ctypes.c_char_p * 10**4).in_dll(library, f"{name}_evidence"))
    assert json.loads(b"".join(iter(pieces.__next__, None)))["limits"] == evidence.limits


class Own(eqx.Module):
    def __call__(self, seen):
        return seen


@pytest.mark.parametrize(
    ("observations", "settings", "message"),
    [
        (Dict(camera=pixels(8, 8), x=VECTOR), {}, r"observation\['camera'\] is an image"),
        (VECTOR, {"encoder": Own()}, "your own encoder, Own"),
        (VECTOR, {"actions": Box(0, 2**31 - 1, (2,), np.int32)}, "action has whole numbers"),
        (Discrete(2, start=2**25), {}, "a float cannot tell apart"),
    ],
)
def test_what_it_does_not_cover_is_refused_by_name(observations, settings, message, tmp_path):
    with pytest.raises(tether.TetherError, match=message):
        tether.export(make(observations, **settings), tmp_path / "p.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("wrong", "message"), [("(1.002f * tanhf({}))", "disagrees"), ("tanhf(", "does not compile")])
def test_wrong_code_is_caught_and_the_file_before_it_stays(wrong, message, tmp_path, monkeypatch):
    tether.export(make(hidden=(3,)), tmp_path / "p.c")
    before = {file: file.read_text() for file in tmp_path.iterdir()}
    monkeypatch.setitem(c_statements._FLOAT_EXPRESSIONS, "tanh", wrong)
    with pytest.raises(RunFailed, match=message):
        tether.export(make(), tmp_path / "p.c")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == before


def test_a_header_is_not_replaced_without_its_source(tmp_path):
    tether.export(make(), tmp_path / "p.c")
    before = (tmp_path / "p.h").read_text()
    (tmp_path / ".p.c.partial").mkdir()
    with pytest.raises(RunFailed, match="cannot write"):
        tether.export(make(hidden=(3,)), tmp_path / "p.c")
    assert (tmp_path / "p.h").read_text() == before


def test_the_command_says_whether_it_checked_and_spares_a_header_of_the_users(tmp_path, monkeypatch, tether_command):
    monkeypatch.chdir(tmp_path)
    policy_file.save(make(), tmp_path / policy_file.NAME)
    monkeypatch.setenv("CC", CORTEX_M4[0])
    status, output, _ = tether_command("export", ".", "--c", "p.c")
    assert status == 0 and re.search(r"agrees with policy.act(.|\n)*bytes of constants.*µs here", output)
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
