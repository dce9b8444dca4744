"""Values and flags as people type them."""

import math

import pytest
from toys import Counter

import tether
from tether.cli import train
from tether.cli.flags import merge_flags
from tether.storage import config


class Typed(Counter):
    """An environment with an argument of each type. Nothing shows the type of `free`."""

    def __init__(self, flag=False, count=1, rate=0.5, word="a", shape=(1, 2), later: bool | None = None, free=None):
        super().__init__()


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """Return the plan that `tether train` would carry out, without training."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "begin_run", lambda plan, *_: plan)
    monkeypatch.setattr(train, "conclude", lambda plan, *_: plan)
    return lambda words: train.main(words.split())


def parse_env_arg(text):
    (value,) = merge_flags({"env": Typed}, {"env_arg": [text]})["env_args"].values()
    return value


ARGUMENTS = {
    "free=FALSE": False,
    "free=tRue": True,
    "free=NULL": None,
    "free=None": None,
    "free=-Inf": -math.inf,
    "free=3": 3,
    "free=0.250": 0.25,
    "free=1e3": 1000.0,
    "free=100k": "100k",
    "free=1,000,000": 1_000_000,
    "free=1,000.5": 1000.5,
    "free=1,2,3": (1, 2, 3),
    "free=3, 4": (3, 4),
    "free=(3,4)": (3, 4),
    "free=[TRUE,false,null]": [True, False, None],
    "free={'a': FALSE, 'b': ['false', none]}": {"a": False, "b": ["false", None]},
    "free={a:1,b:[red,green]}": {"a": 1, "b": ["red", "green"]},
    "free={name}": "{name}",
    "free=a,b": "a,b",
    "free=4x4": "4x4",
    "free=1.2.3": "1.2.3",
    "free=2024-01-05": "2024-01-05",
    "free='007'": "007",
    "free=“abc”": "abc",
    r"free='C:\new\table.csv'": r"C:\new\table.csv",
    "'free=3'": 3,
    "flag=OFF": False,
    "flag=yes": True,
    "flag='false'": False,
    "later=no": False,
    "count=007": 7,
    "count=1e3": 1000,
    "count=1,024": 1024,
    "count=10k": 10_000,
    "count=2.0": 2.0,
    "count=auto": "auto",
    "count='5'": 5,
    "rate=0,05": 0.05,
    "rate=2": 2,
    "word=off": "off",
    "word=007": "007",
    "word=NONE": "NONE",
    "word=none": None,
    "word=3": 3,
    "word=[abc]": "[abc]",
    "shape=64,64": (64, 64),
    "shape=128,128": (128, 128),
}


@pytest.mark.parametrize("text", ARGUMENTS)
def test_an_environments_argument_has_the_value_and_type_that_was_meant(text):
    assert repr(parse_env_arg(text)) == repr(ARGUMENTS[text])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("free=[yes,no]", "write true"),
        ("free=1,024", "1024 or 1.024"),
        ("free=[1,024]", "not a list"),
        ("free=[a.csv,b.csv]", "not a list"),
        ("free=[1,000]", "not a list"),
        ("free=1,count=2", "its own --env-arg"),
        ("flag=flase", "true or false"),
        ("count=100.000", "Write 100000"),
        ("rate=1,500", "1500 or 1.5"),
        ("shape=1,024", "[1024]"),
        ("word=1.10", "For text"),
    ],
)
def test_an_argument_with_two_readings_is_refused_with_how_to_write_each(text, message):
    with pytest.raises(tether.TetherError) as caught:
        parse_env_arg(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value", "message"),
    [("off", "off", "write false"), ("007", "007", "write 7"), ("1,5", (1, 5), "Write 1.5"), ("a,b=c", "a,b=c", "own")],
)
def test_an_ambiguous_argument_that_a_working_command_may_hold_is_read_as_python_would_with_a_warning(
    text, value, message
):
    with pytest.warns(UserWarning, match=message):
        assert parse_env_arg(f"free={text}") == value


def test_a_word_in_quotes_does_not_switch_an_argument_on(tether_command, tmp_path):
    with pytest.raises(tether.TetherError, match="Write False without quotes"):
        tether.train(Typed, env_args={"word": "off", "flag": "Off"})
    (tmp_path / "a.toml").write_text('env = "FrozenLake-v1"\nenv_args = {desc = "none", is_slippery = "FALSE"}')
    status, _, error = tether_command("train", "--config", tmp_path / "a.toml", "--out", tmp_path / "run")
    assert status == 2
    assert "--env-arg desc=None" in error
    assert "in a settings file false" in error


def test_a_registered_environments_signature_is_read_too(planned):
    assert planned("FrozenLake-v1 --env-arg is_slippery=no map_name=8x8").env_args == {
        "is_slippery": False,
        "map_name": "8x8",
    }


@pytest.mark.parametrize(
    "text", ["1500000", "1.5M", "1,5m", "1.500M", "1500 k", "1.5e6", "1,500,000", "1.500.000", "1 500 000", "15,00,000"]
)
def test_a_count_is_read_with_any_separators(text, planned, tmp_path):
    (tmp_path / "a.toml").write_text(f'steps = "{text}"')
    assert planned("X-v0 --config a.toml").options.steps == 1_500_000
    assert train.main(["X-v0", "--steps", f"'{text}'"]).options.steps == 1_500_000


def test_a_point_that_may_mark_thousands_is_refused_in_a_flag_a_file_and_python(planned, tmp_path):
    (tmp_path / "a.toml").write_text("steps = 100.000")
    for attempt in (
        lambda: planned("X-v0 --steps 100.000"),
        lambda: planned("X-v0 --config a.toml"),
        lambda: tether.train("X-v0", steps="100.000"),
    ):
        with pytest.raises(tether.TetherError, match=r"Write 100000 .* or else 100\."):
            attempt()
    (tmp_path / "a.toml").write_text("steps = 1e6\ngamma = 1.000\ntarget_return = 1_000.5")
    options = planned("X-v0 --config a.toml").options
    assert (options.steps, options.target_return) == (10**6, 1000.5)


SIZES = {
    "64,64": (64, 64),
    "128,128": (128, 128),
    "8,128": (8, 128),
    "1,024": (1024,),
    "[1,200]": (1, 200),
    "1,024 512": (1024, 512),
    "2,048,2,048": (2048, 2048),
    "1 200": (1, 200),
    "'64 64'": (64, 64),
    "": (),
}


@pytest.mark.parametrize("text", SIZES)
def test_sizes_are_the_same_from_a_flag_and_from_python(text, planned):
    assert planned(f"X-v0 --hidden {text}").network.hidden == tether.Network(hidden=text).hidden == SIZES[text]


@pytest.mark.parametrize(
    ("text", "level"),
    [("1,000,000", 1e6), ("1,000.5", 1000.5), ("1.000,5", 1000.5), ("1 000", 1000), ("0,5/step", 0.5), ("2,5%", 0.025)],
)
def test_a_limit_is_read_with_any_separators(text, level):
    assert config.limits_of(merge_flags({}, {"limit": [f"x={text}"]}))[0].level == level


def test_a_limit_that_may_be_in_thousands_says_how_it_was_read():
    with pytest.warns(UserWarning, match="25.000 is read as 25. For thousands, write 25000"):
        assert config.limits_of({"limits": {"x": "25.000"}})[0].at_most == 25
    with pytest.raises(tether.TetherError, match="Write 1000"):
        config.limits_of({"limits": {"x": {"at_most": "1,000"}}})


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("--env X-v0", "X-v0"),
        ("--hidden 32 32 X-v0", "X-v0 --hidden 32 32"),
        ("--hidden 32 Pendulum --seed 1", "Pendulum --hidden 32 --seed 1"),
        ("--critic-only a b my.py:Env", "my.py:Env --critic-only a b"),
        ("--limits a=1 b>=2 X-v0", "X-v0 --limit a=1 --limit b>=2"),
        ("X-v0 --limit a = 1 --cost a='reward'", "X-v0 --limit a=1 --cost a=reward"),
        ("X-v0 --env_args a=1, b=2", "X-v0 --env-arg a=1 --env-arg b=2"),
        ("--sample FALSE --render=yes X-v0", "X-v0 --no-sample --render"),
        ("X-v0 --sample none", "X-v0"),
        ("'X-v0' —steps 5k -seed 2 --Algorithm PPO", "X-v0 --steps 5000 --seed 2 --algo ppo"),
        ("X-v0 --algo ppo --gamma 0,9 --target-return −1,000.5", "X-v0 --algo ppo --gamma 0.9 --target-return=-1000.5"),
    ],
)
def test_an_unusual_spelling_with_a_clear_meaning_is_accepted(typed, canonical, planned):
    assert planned(typed) == planned(canonical)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train X-v0 --hidden 1,536", "Write 1536 for one, or 1 536 for two"),
        ("train X-v0 --steps 1,500k", "Write 1500k"),
        ("train X-v0 --steps 100 000", "--steps takes one value, but 100 is followed by 000"),
        ("train X-v0 steps=5k", "Write --steps 5k"),
        ("train ppo X-v0", "Write --algo ppo"),
        ("train X-v0 Y-v0", "one ENV, but was given X-v0 and Y-v0"),
        ("train a.toml", "Write --config a.toml"),
        ("train X-v0 --limit a 1", "--limit takes NAME=VALUE"),
        ("train X-v0 --limit a=1,b=2", "a --limit of its own"),
        ("train X-v0 --limit a=1,000", "Write 1000"),
        ("train X-v0 --render maybe", "true, false or nothing"),
        ("train X-v0 --render=maybe", "true or false"),
        ("train X-v0 --resume", "tether resume RUN"),
        ("train X-v0 --encoder x", "unknown argument --encoder"),
        ("check", "ENV is missing"),
        ("check --env X-v0", "no environment is registered as 'X-v0'"),
        ("eval run X-v0", "Write --env X-v0"),
        ("eval run --steps 5", "--episodes"),
        ("resume --run nowhere", "nowhere is not a run folder"),
        ("resume run --gamma 0.9", "gamma cannot change"),
        ("export run p.onnx", "Write --onnx p.onnx"),
        ("export run", "--onnx policy.onnx"),
        ("report run r.html", "Write --out r.html"),
        ("compare a --json b", "a is not a run folder"),
        ("CartPole-v1", "tether train CartPole-v1"),
        ("--steps 5 train", "The command comes first"),
    ],
)
def test_a_refusal_names_its_cause(words, message, tether_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, error = tether_command(*words.split())
    assert (status, output) == (2, "")
    assert message in error
