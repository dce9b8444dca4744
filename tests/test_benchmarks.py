import shutil

from benchmarks import records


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
