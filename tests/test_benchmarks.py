import math
import shutil

from benchmarks import headline, records


def test_a_result_is_stale_once_code_that_trains_has_changed_and_not_for_words_or_pages(tmp_path):
    for folder in "src", "benchmarks":
        shutil.copytree(records.ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))

    def stale_after(name, old, new):
        file = tmp_path / "src/tether" / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        return records.is_stale({"source": records.source_of(tmp_path)})

    assert not stale_after("maths/adam.py", '"""Adam', '# Words.\n"""More words. Adam')
    assert not stale_after("report/page.py", "import ", "import sys, ")
    assert stale_after("maths/adam.py", "state.steps + 1", "state.steps + 2")
    assert records.is_stale({}) and not records.is_stale({"peer": True})


def test_a_table_says_that_it_is_stale_for_just_as_long_as_it_is(tmp_path, monkeypatch):
    fresh, page, text = (
        {"source": records._source()},
        tmp_path / "README.md",
        "<!-- studies: x -->\n| 1 |\n{}<!-- end -->\n",
    )
    monkeypatch.setattr(records, "ROOT", tmp_path)
    monkeypatch.setattr(records, "RESULTS", tmp_path)
    page.write_text(text.format(""))
    old = {"commit": "abc", "source": "other"}
    for result, foot in *[(old, "\n*All from earlier source: `abc`.*\n")] * 2, (fresh, ""):
        records.append("studies", {"name": "x", **result})
        records.mark_stale()
        assert page.read_text() == text.format(foot)


def test_a_run_that_never_arrived_is_not_counted_as_fast():
    def median(*times):
        return headline.median_time([{"seconds": abs(time), "arrived": time > 0} for time in times])

    assert median(300, -100, 200) == 300
    assert median(200, -100) == median(-50, 200, -100) == math.inf
