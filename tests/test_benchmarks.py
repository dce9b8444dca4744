import math

from benchmarks import headline, records


def test_a_table_replaces_the_last_and_names_the_commits_of_tethers_results(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "ROOT", tmp_path)
    page = tmp_path / "README.md"
    page.write_text("<!-- race -->\n| 1 |\n<!-- end -->\n")
    records.publish("race", "| 2 |", [{"commit": "abc"}, {"commit": "def", "peer": True}, {"commit": "abc"}])
    assert page.read_text() == "<!-- race -->\n| 2 |\n\n*Measured at `abc`.*\n<!-- end -->\n"


def test_a_run_that_never_arrived_is_not_counted_as_fast():
    def median(*times):
        return headline.median_time([{"seconds": abs(time), "arrived": time > 0} for time in times])

    assert median(300, -100, 200) == 300
    assert median(200, -100) == median(-50, 200, -100) == math.inf
