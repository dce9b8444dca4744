"""A run's time is divided among its phases."""

import json
import types

from bench import quick
from toys import Drift

from tether import phases
from tether.report.single import report


def test_a_phase_inside_another_is_not_counted_twice(monkeypatch):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(phases, "time", clock)
    with phases.recording():
        clock.now += 1
        with phases.during("training"):
            clock.now += 2
            with phases.during("compiling"):
                clock.now += 4
            clock.now += 8
        clock.now += 16
        assert phases.seconds_so_far() == {"preparation": 17, "training": 10, "compiling": 4}


def test_the_summary_and_the_report_show_each_phase(tmp_path):
    quick(Drift, out=tmp_path, eval_episodes=2)
    names = ["preparation", "compiling", "training", "evaluation", "selection"]
    assert set(json.loads((tmp_path / "summary.json").read_text())["phase_seconds"]) == set(names)
    page = report(tmp_path).read_text()
    assert all(f"<dt>{name}</dt>" in page for name in names)
