"""A study's verdicts share one risk, and its folder leaks no argument and loses no file."""

import errno
import json
import math
import shutil
from pathlib import Path

import controllers
import pytest
from bench import SMALL
from in_process import InProcessExecutor

import tether
from tether.storage import config, folder
from tether.storage.study_file import StudyFile
from tether.studies import best_run, reevaluation

ALGORITHM = tether.A2C(rollout=16, optimiser="adam")
# Episodes of one step that cost nothing, so that "never" is met as soon as there are enough of them.
OPTIONS = {"steps": 64, "envs": 4, "workers": 0, "network": SMALL, "progress": False}
OPTIONS |= {"env_args": {"length": 1, "cost": 0}, "limits": [tether.Limit("cost", at_most=0)]}
ENDINGS = ["terminated", "truncated"]


def sweep_endings(executor, endings=ENDINGS, **changes):
    return tether.sweep(
        "toys:Counter", ALGORITHM, vary={"env_args.ending": endings}, executor=executor, **OPTIONS | changes
    )


def risk_taken(evaluation):
    """The chance that this many episodes all keep the limit, if in truth one in a hundred breaks it."""
    assert evaluation.verdicts["cost"].status == "met"
    return 0.99 ** evaluation.verdicts["cost"].episodes


def test_all_the_verdicts_of_a_study_take_five_percent_together(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first = sweep_endings(InProcessExecutor(), seeds=1, progress=True)
    announced = capsys.readouterr().err
    assert f"takes {first.runs[0].evaluation.verdicts['cost'].episodes} episodes or more in place of 299" in announced
    removed = first.runs[1]
    shutil.rmtree(removed.folder)
    again = sweep_endings(InProcessExecutor(), seeds=1)
    assert again.folder == first.folder
    assert risk_taken(again.runs[1].evaluation) < risk_taken(removed.evaluation)
    evaluations = [run.evaluation for run in (*again.runs, removed, first.best)]
    assert 0.04 < sum(map(risk_taken, evaluations)) <= 0.05

    shown = [path.name for path in tmp_path.rglob("*")]
    shown += [(first.folder / name).read_text() for name in ("study.json", "study.html")]
    assert "value 2" in str(first)
    assert "truncated" not in str(shown) + str(first) + announced
    with pytest.raises(tether.TetherError, match="holds another study: its vary is not this one's"):
        sweep_endings(InProcessExecutor(), endings=ENDINGS[::-1], seeds=1, out=first.folder)
    (first.folder / "study.html").write_text("my notes")
    with pytest.raises(tether.TetherError, match="would be lost"):
        sweep_endings(InProcessExecutor(), seeds=1)


def test_a_study_of_version_1_continues_and_its_runs_are_evaluated_at_their_shares_of_the_risk(tmp_path):
    shutil.copy(Path(__file__).parent / "samples/study-version-1.json", tmp_path / "study.json")
    arguments = OPTIONS["env_args"] | {"ending": "terminated"}
    old = tether.train(
        "toys:Counter", ALGORITHM, out=tmp_path / "1-ending=terminated-seed0", **OPTIONS | {"env_args": arguments}
    )
    assert risk_taken(old.evaluation) > 0.049

    executor = InProcessExecutor()
    study = sweep_endings(executor, seeds=1, out=tmp_path)
    assert [type(job).__name__ for job in executor.jobs] == ["Reevaluation", "Training", "Reevaluation"]
    assert study.runs[0].policy.digest() == old.policy.digest()
    assert sum(risk_taken(run.evaluation) for run in (*study.runs, study.best)) <= 0.05
    assert executor.jobs[0].seed != executor.jobs[2].seed
    assert "terminated" not in (tmp_path / "study.json").read_text() + str(list(tmp_path.rglob("*")))


def test_a_violation_that_was_seen_outlasts_a_second_evaluation():
    def evaluate(cost, episodes):
        options = {"limits": OPTIONS["limits"], "env_args": {"length": 1, "cost": cost}, "episodes": episodes}
        return tether.evaluate(controllers.idle, "toys:Counter", **options)

    def final_status(first, second):
        combined = reevaluation.with_upheld_verdicts(second, first.verdicts, kept_statuses=("violated", "met"))
        return combined.verdicts["cost"].status

    met = evaluate(cost=0, episodes=300)
    undecided = evaluate(cost=0, episodes=10)
    violated = evaluate(cost=1, episodes=10)
    assert final_status(violated, met) == "violated"
    assert final_status(met, violated) == "violated"
    assert final_status(met, undecided) == "met"


@pytest.mark.parametrize(
    "wrapped", [str, lambda text: {"servers": [f"tcp://me:{text}@plant"]}, lambda text: text * 300]
)
def test_arguments_are_told_apart_by_nothing_that_can_be_guessed(wrapped, tmp_path):
    def study_of(password):
        return StudyFile.of("sweep", {"env_args": {"login": wrapped(password)}}, {}, {})

    stored = []
    for study_folder in (tmp_path / "a", tmp_path / "b"):
        study_folder.mkdir()
        study_of("1234").write(study_folder)
        stored.append(json.loads((study_folder / "study.json").read_text())["subject"]["env_args.login"])
    assert stored[0] != stored[1]
    assert "1234" not in str(stored)
    study_of("1234").continued(tmp_path / "a")
    with pytest.raises(tether.TetherError, match=r"its env_args\.login is not this one's\. Choose"):
        study_of("1235").continued(tmp_path / "a")


def test_a_failure_is_reported_without_the_password_that_it_quotes():
    plan = config.to_plan({"env": "toys:Counter", "env_args": {"servers": ["tcp://me:hunter2@plant"]}})
    (line,) = best_run.closing_findings([], None, {"seed0": "login with hunter2 refused"}, [plan])
    assert "refused" in line
    assert "hunter2" not in line


def test_settings_that_the_search_did_not_write_are_never_replaced(tmp_path):
    file = StudyFile({})
    (tmp_path / "best.toml").write_text("gamma = 0.9")
    with pytest.raises(tether.TetherError, match="would be lost"):
        file.require_own_settings(tmp_path)
    file.settings_hash = file.hash_of_settings(tmp_path)
    file.require_own_settings(tmp_path)
    (tmp_path / "best.toml").write_text("gamma = 0.95")
    with pytest.raises(tether.TetherError, match="would be lost"):
        file.require_own_settings(tmp_path)


def test_a_grid_evaluates_each_plant_and_numbers_its_text(tether_command, tmp_path):
    command = "eval --env toys:Counter --env-arg length=1 --env-arg cost=0 --limit cost=0 --json"
    grid = "--vary", "ending=terminated,truncated", "--out", tmp_path / "a.html"
    status, output, errors = tether_command(*command.split(), *grid, "--controller", f"{controllers.__file__}:idle")
    cells = json.loads(output)
    assert status == 0
    assert [cell["env_args"]["ending"] for cell in cells] == ["value 1", "value 2"]
    assert cells[0]["episodes"] == math.ceil(math.log(0.05, 0.99))
    assert "truncated" not in output + errors + (tmp_path / "a.html").read_text()


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_folder_is_locked_on_a_file_system_without_flock(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, "no flock here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with folder.locked(tmp_path), pytest.raises(tether.TetherError, match=r"another process.*remove"):
        folder.locked(tmp_path).__enter__()
    with folder.locked(tmp_path):
        folder.require_free(tmp_path)


def test_a_study_is_not_continued_after_an_edit_to_a_file_that_its_plant_imports(tmp_path):
    constants = tmp_path / "counter_constants.py"
    constants.write_text("EXTRA_STEPS = 0\n")
    (tmp_path / "longer_counter.py").write_text(
        "from counter_constants import EXTRA_STEPS\n"
        "from toys import Counter\n"
        "def make(length, cost):\n"
        "    return Counter(length + EXTRA_STEPS, cost=cost)\n"
    )
    options = OPTIONS | {"executor": InProcessExecutor(), "out": tmp_path / "study", "eval_episodes": 2}
    tether.sweep(f"{tmp_path}/longer_counter.py:make", ALGORITHM, seeds=1, **options)
    constants.write_text("EXTRA_STEPS = 1\n")
    with pytest.raises(tether.TetherError, match=r"another plant: EXTRA_STEPS in counter_constants\.py was edited"):
        tether.sweep(f"{tmp_path}/longer_counter.py:make", ALGORITHM, seeds=2, **options)
