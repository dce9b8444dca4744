"""An environment's text arguments are in the run's settings file, and in no other."""

import functools
import shutil
import types
from pathlib import Path

import gymnasium as gym
import pytest
from bench import quick
from remote import Remote

import tether
from tether.storage import text_arguments

OLD_RUN = Path(__file__).parent / "samples/version-2/with-text-and-a-start"
URL = "opc://ada:swordfish@plant"
ARGUMENTS = {"url": URL, "login": {"keys": [b"xyzzy42"]}, "gains": (3, 4)}


def files_with_a_secret(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.name for path in files if any(word in path.read_bytes() for word in (b"swordfish", b"xyzzy42"))}


def export_and_report(run, folder, tether_command):
    assert tether_command("export", run, "--onnx", folder / "p.onnx", "--c", folder / "p.c", "--force")[0] == 0
    assert tether_command("report", run, "--out", folder / "report.html")[0] == 0


def test_only_the_settings_file_holds_text_arguments_even_after_an_error_that_quotes_them(tmp_path, tether_command):
    with pytest.raises(tether.TetherError, match="swordfish"):
        quick("remote:Remote", env_args=ARGUMENTS | {"fails_after": 40}, out=tmp_path / "run")
    export_and_report(tmp_path / "run", tmp_path, tether_command)
    assert files_with_a_secret(tmp_path) == {"config.toml"}
    assert "ConnectionError: the server refused" in (tmp_path / "report.html").read_text()
    assert "gains=(3, 4)" in (tmp_path / "p.h").read_text()


def test_the_keywords_of_a_partial_or_a_spec_are_in_no_file(tmp_path):
    spec = gym.envs.registration.EnvSpec("Remote-v0", Remote, kwargs={"login": Path("/keys/xyzzy42")})
    quick(functools.partial(Remote, url=URL), out=tmp_path / "partial")
    quick(lambda: gym.make(spec), out=tmp_path / "spec")
    assert files_with_a_secret(tmp_path) == set()


def test_a_run_of_the_last_release_is_exported_without_its_text_arguments(tmp_path, tether_command):
    run = shutil.copytree(OLD_RUN, tmp_path / "run")
    assert "policy.safetensors" in files_with_a_secret(run)
    (tmp_path / "shipped").mkdir()
    export_and_report(run, tmp_path / "shipped", tether_command)
    assert files_with_a_secret(tmp_path / "shipped") == set()


@pytest.mark.parametrize(
    "wrap",
    [
        str,
        str.encode,
        Path,
        lambda text: [1, {"a": (text,)}],
        lambda text: text * 300,
        lambda text: types.SimpleNamespace(key=text),
    ],
)
def test_what_is_shown_does_not_depend_on_the_text_so_no_hash_gives_it_away(wrap):
    assert text_arguments.shown(wrap("abc")) == text_arguments.shown(wrap("xyz"))
    argument = wrap("abc")
    texts = text_arguments.texts_in({"": argument})
    assert "abc" not in text_arguments.redacted(f"bad {argument!r:.40}", texts)


@pytest.mark.parametrize("name", ["pin", "db_password", "apiKey", "PLC_PIN"])
def test_a_number_is_a_secret_where_its_name_says_so(name):
    assert text_arguments.shown(918273, name) == text_arguments.shown({name: 918273}) == "<text>"
    assert "918273" not in text_arguments.redacted("bad code 918273", text_arguments.texts_in({name: 918273}))
    assert text_arguments.shown(918273, "spin_rate") == 918273
