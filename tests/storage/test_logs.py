"""A log gives the steps that were played, however it was saved, or else the error says where it is wrong."""

import contextlib
import re

import gymnasium as gym
import jax
import numpy as np
import pytest
from controllers import PI, Loaded, proportional
from gymnasium import spaces
from toys import Anything, Drift

import tether
from tether.envs.catalogue import adapt
from tether.storage.logs import log_reader, sources

CLEAN = """episode,observation_0,observation_1,action_0,action_1,reward,terminated,truncated
1,0.5,-1250.25,0.125,1,-1.5,0,0
1,0.25,2,-0.5,0,-2,1,0
2,1e-3,3.5,0,0.75,4,0,0
2,7,8,0,0,5,0,1
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read(given, env=Drift, limits=()):
    with contextlib.closing(adapt(env, None, [limit.as_cost() for limit in limits])) as environment:
        return log_reader.read(given, environment, 10**6)


def save_csv(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "plant.csv"
    path.write_bytes(text.encode(encoding))
    return path


def each_line(text, change):
    """Replace each line by `change(line, number)`. The header is number 0."""
    return "".join(f"{change(line, number)}\n" for number, line in enumerate(text.splitlines()))


def with_time_and_remark(line, number):
    time = f"08:0{number}" if number else "Time"
    return f'{time},{line},"a, b",'


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("-1250", "-1.250"),
    "quoted decimal commas": each_line(EUROPEAN, lambda line, _: ",".join(f'"{cell}"' for cell in line.split(";"))),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,,,\n"),
    "title": 'sep=;\nActions of line 3, "March";;\n\n' + EUROPEAN,
    "capitals": CLEAN.upper(),
    "other names": CLEAN.replace("observation_1", "Obs 2 (K)")
    .replace("observation_0", "obs[1]")
    .replace("action_", "act"),
    "extra columns": each_line(CLEAN, with_time_and_remark),
    "reordered": each_line(CLEAN, lambda line, _: ", ".join(line.split(",")[::-1])),
    "words": CLEAN.replace(",1,0\n", ",TRUE,FALSE\n").replace("\n1,", "\nrun A,").replace("\n2,", "\nrun B,"),
    "joined": CLEAN.replace("2,1e-3", CLEAN.splitlines()[0] + "\n2,1e-3"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_same_steps(form, tmp_path):
    log = read(save_csv(tmp_path, FORMS[form]))
    steps = log.steps
    np.testing.assert_array_equal(
        steps.observation.parts[0], np.float32([[0.5, -1250.25], [0.25, 2], [1e-3, 3.5], [7, 8]])
    )
    assert steps.action[0].tolist() == [[0.125, 1], [-0.5, 0], [0, 0.75], [0, 0]]
    assert steps.rewards_and_costs[:, 0].tolist() == [-1.5, -2, 4, 5]
    assert steps.episode_step.tolist() == [1, 2, 1, 2]
    assert steps.terminated.tolist() == [0, 1, 0, 0]
    assert log.followed.tolist() == [1, 1, 1, 0]
    assert steps.next_observation.parts[0][2].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("text", "episode_steps", "terminated"),
    [
        ("obs,act,done\n0,0,0\n0,0,1\n0,0,0\n0,0,0\n0,0,1\n", [1, 2, 1, 2, 3], [0, 1, 0, 0, 0]),
        ("obs,act\n0,0\nobs,act\n0,0\n# a remark\n0,0\n", [1, 1, 2], [0, 0, 0]),
        (f"episode,obs,act\n{2**60},0,0\n,0,0\n{2**60 + 1},0,0\n", [1, 2, 1], [0, 0, 0]),
    ],
    ids=["done", "joined", "long labels"],
)
def test_episodes_end_where_the_log_says(text, episode_steps, terminated, tmp_path):
    with contextlib.closing(adapt(Anything, max_episode_steps=3)) as environment:
        steps = log_reader.read(save_csv(tmp_path, text), environment, 9).steps
    assert steps.episode_step.tolist() == episode_steps
    assert steps.terminated.tolist() == terminated


def test_a_key_that_ends_in_a_digit_is_not_taken_for_an_entry(tmp_path):
    observations = spaces.Dict({"temp": spaces.Box(0, 9, (1,)), "temp1": spaces.Box(0, 9, (1,))})
    steps = read(save_csv(tmp_path, "Temp,Temp1,action\n3,4,0\n"), lambda: Anything(observations)).steps
    assert [part.item() for part in steps.observation.parts] == [3, 4]


def test_a_remark_in_windows_own_encoding_loses_no_number(tmp_path):
    path = save_csv(tmp_path, each_line(CLEAN, lambda line, _: f"{line},°C"), "cp1252")
    assert read(path).steps.rewards_and_costs[:, 0].tolist() == [-1.5, -2, 4, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nobs0,obs1,act0,act1\n1,2,0,75\n1,2,0,80\n", r"line 3, column 4 \(act1\) is '75', .*from -1 to 1"),
        ("time,obs0,obs1,act0,act1\n#N/A,#N/A,2,0,0\n", "line 2, column 2"),
        ('obs0,obs1,act0,act1,note\n1,2,0,0,"pump\n1,2,0,0,\n', "line 2 of .* is not CSV"),
        ('obs0,obs1,act0,act1,note\n1,2,0,0,"pump\n1,2,0,0,6"\n', "line 2 of .* runs on"),
        ("obs0;obs1;act0;act1\n1.250;2;0;0\n", "is 1.250, and no number shows"),
        (CLEAN.replace(",0,0\n", ",2,0\n"), r"line 2, column 7 \(terminated\)"),
        (CLEAN + "episode,observation_1,observation_0,action_0,action_1\n", "line 6, .* a second header there differs"),
        ("obs0,obs1,act0,act1\nK,m,-,-\n1,2,0,0\n" * 2 + "obs0,obs1,act0,act1\nF,m,-,-\n", "units .* line 8, .* 'F'"),
        (CLEAN + "1,2,0,0\n" * 100 + "1,2\0\0,0,0\n", "line 106 of .* zero byte"),
        (EUROPEAN.replace("3,5", "3.5"), r"line 4, column 3 .* is '3.5', but other numbers have another decimal mark"),
        (CLEAN.replace(".", ","), "line 2 of .* has 12 cells, and its header 8. With decimal commas"),
        ("obs0;obs1;act0;act1\n1,250;2;0;0\n", "line 2, column 1 .* is 1,250, and no number shows"),
        (CLEAN.replace("observation_1", "level"), "observation has 2 entries in this environment, but .* has 1"),
        (CLEAN.replace("observation", "x"), "lacks observation_0 to observation_1. It has: episode, x_0"),
        (CLEAN.replace("reward", "Action 1"), "either could be"),
        ("1,2,0,0\n", "no line that names its columns"),
        ("", "It is empty"),
        (CLEAN.splitlines()[0], "no steps"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, message, tmp_path):
    with pytest.raises(tether.TetherError, match=message):
        read(save_csv(tmp_path, text))


def test_an_observation_beyond_its_bounds_is_left_out_if_rare_and_else_a_warning(tmp_path):
    rows = ["observation,action", *["0.5,1"] * 20]
    log = read(save_csv(tmp_path, "\n".join([*rows, "50,1"])), Anything)
    assert len(log.followed) == 20
    assert "1 row outside the space (line 22, column 1 (observation) is '50')" in log.summary
    with pytest.warns(UserWarning, match="So are 9 rows"):
        read(save_csv(tmp_path, "\n".join([*rows, *["50,1"] * 9])), Anything)


def test_a_file_that_is_too_large_holds_a_pickle_or_is_utf_16_is_refused(tmp_path):
    with (tmp_path / "year.csv").open("wb") as file:
        file.truncate(sources.MAX_CSV_BYTES + 10**6)
    with pytest.raises(tether.TetherError, match="the maximum is 256"):
        read(tmp_path / "year.csv")

    np.savez(tmp_path / "objects.npz", observations=np.array([{}, {}]), actions=np.zeros((2, 2)))
    with pytest.raises(tether.TetherError, match="plain arrays"):
        read(tmp_path / "objects.npz")

    with pytest.raises(tether.TetherError, match="not UTF-8"):
        read(save_csv(tmp_path, CLEAN, "utf-16"))


def mixed_spaces():
    """An environment with nested spaces, a mask, keys that differ only in case, and a key that looks like a formula."""
    observations = spaces.Dict(
        {"=T": spaces.Box(0, 1, (2, 2)), "t": spaces.Discrete(3, start=-1), "T": spaces.Box(0, 9, ())}
    )
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 5, (1,), np.float64)])
    return Anything(
        observations, actions, reward=lambda action: action[1][0], mask=lambda env: np.arange(3) != env.time % 2
    )


@pytest.mark.parametrize("name", ["log.csv", "log.npz"])
def test_what_is_recorded_is_read_back(name, tmp_path):
    shown = []
    limits = [tether.Limit("=fuel", at_most=9, cost=lambda obs, action, info: action[0])]

    def controller(observation):
        shown.append(observation)
        return 2, [float(observation["T"]) / 3]

    evaluation = tether.evaluate(controller, mixed_spaces, limits=limits, episodes=4, record=tmp_path / name)
    steps = read(tmp_path / name, mixed_spaces, limits).steps
    # Between episodes, the controller is shown the first observation again, to check that it keeps no state.
    shown = list({observation["=T"].tobytes(): observation for observation in shown}.values())
    for key, part in zip(mixed_spaces().observation_space, steps.observation.parts, strict=True):
        np.testing.assert_array_equal(part, [observation[key] for observation in shown])
    totals = steps.rewards_and_costs.reshape(4, 5, 2).sum(1)
    np.testing.assert_allclose(totals, np.transpose([evaluation.returns, evaluation.costs["=fuel"]]))
    assert steps.episode_step.tolist() == [1, 2, 3, 4, 5] * 4
    assert steps.observation.mask[1].tolist() == [1, 0, 1]
    if name.endswith(".csv"):
        # No cell starts as a spreadsheet's formula does.
        assert not re.search(r"(^|,)[=+@]", (tmp_path / name).read_text(), re.M)
    with pytest.raises(tether.TetherError, match="never overwritten"):
        tether.evaluate(controller, mixed_spaces, record=tmp_path / name)


def test_a_cost_is_computed_where_the_log_has_its_inputs_and_is_otherwise_unknown(tmp_path):
    path = save_csv(tmp_path, each_line(CLEAN, lambda line, number: f"{line},{100 * number if number else 'Heat'}"))
    costs = "heat > 250", "abs(action[0] - previous_action[0])", "next_obs[1]", "pressure", "env.level"
    limits = [tether.Limit(str(number), at_most=1, cost=cost) for number, cost in enumerate(costs)]
    limits.append(tether.Limit("lenient", at_most=1, cost=lambda obs, action, info: info.get("leak", 0)))
    unknown = [np.nan] * 4
    expected = [[0, 0, 1, 1], [0, 0.625, 0, 0], [2, np.nan, 8, np.nan], unknown, unknown, unknown]
    np.testing.assert_array_equal(read(path, limits=limits).steps.rewards_and_costs[:, 1:].T, expected)


def test_a_peak_gives_its_excess_both_from_logged_values_and_from_a_recording(tmp_path):
    limits = [tether.Limit("high", at_most=0.25, of="peak", cost="obs[0]")]
    path = save_csv(tmp_path, "obs,act,cost.high\n0,0,0.125\n0,0,1\n")
    assert read(path, Anything, limits).steps.rewards_and_costs[:, 1].tolist() == [0, 0.75]
    tether.evaluate(lambda _: 0, Anything, limits=limits, episodes=2, record=tmp_path / "record.csv")
    steps = read(tmp_path / "record.csv", Anything, limits).steps
    excess = np.maximum(steps.observation.parts[0][:, 0] - 0.25, 0)
    assert excess.any()
    np.testing.assert_allclose(steps.rewards_and_costs[:, 1], excess, atol=1e-6)


def test_arrays_under_their_customary_names_are_the_same_steps(tmp_path):
    tether.evaluate(proportional, Drift, episodes=3, record=tmp_path / "ours.npz")
    ours = np.load(tmp_path / "ours.npz")
    np.savez(
        tmp_path / "theirs.npz",
        observations=ours["observation"],
        actions=ours["action"],
        rewards=ours["reward"],
        terminals=ours["terminated"],
        timeouts=ours["truncated"],
    )
    # Only our own file has the last next observation of each episode.
    our_steps = read(tmp_path / "ours.npz").steps._replace(next_observation=None)
    their_steps = read(tmp_path / "theirs.npz").steps._replace(next_observation=None)
    jax.tree.map(np.testing.assert_array_equal, our_steps, their_steps)


def test_arrays_of_different_lengths_are_refused(tmp_path):
    np.savez(tmp_path / "long.npz", observations=np.zeros((4, 2)), actions=np.zeros((3, 2)))
    with pytest.raises(tether.TetherError, match="4 rows of observations, but 3 of actions"):
        read(tmp_path / "long.npz")


@pytest.mark.filterwarnings("ignore")
def test_a_minari_dataset_is_read_as_an_object_by_its_id_or_from_its_folder(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    class WithInfoOnReset(gym.Wrapper):
        def reset(self, **options):
            observation, _ = self.env.reset(**options)
            return observation, {"spill": 0.0, "effort": 0.0}

    env = minari.DataCollector(WithInfoOnReset(Loaded()), record_infos=True)
    expected_rows = []
    for seed in range(2):
        observation, _ = env.reset(seed=seed)
        controller = PI()
        for _ in range(20):
            action = controller.act(observation).astype(np.float32)
            next_observation, reward, _, _, info = env.step(action)
            expected_rows.append([*observation, *action, reward, info["effort"], *next_observation])
            observation = next_observation
    dataset = env.create_dataset("plant/pi-v0")

    for given in dataset, "plant/pi-v0", tmp_path / "plant" / "pi-v0":
        log = read(given, Loaded, [tether.Limit("effort", at_most=9)])
        steps = log.steps
        columns = [*steps.observation.parts, *steps.action, steps.rewards_and_costs, *steps.next_observation.parts]
        np.testing.assert_allclose(np.hstack(columns), expected_rows, rtol=1e-6)
        assert log.followed.all()
        assert steps.truncated.sum() == 2

    # Without its spaces, the dataset could be opened only by making its environment.
    metadata = tmp_path / "plant/pi-v0/data/metadata.json"
    metadata.write_text(metadata.read_text().replace('"action_space"', '"other_space"'))
    for given in "plant/pi-v0", tmp_path / "plant" / "pi-v0":
        with pytest.raises(tether.TetherError, match="would run the code that it names"):
            read(given, Loaded, [])
