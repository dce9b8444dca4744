"""A historian's export gives the transitions that the plant made, and no others.

Each row's observation is its true step number, so the right answer is known whatever was done to the file.
"""

import contextlib
import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from gymnasium import spaces
from toys import Anything

import tether
from tether.envs.catalogue import adapt
from tether.storage.logs import log_reader

pytestmark = pytest.mark.filterwarnings("ignore:.*does not say how its episodes end")

MINUTE = timedelta(minutes=1)
# Forty rows from here pass a midnight, on dates that can be read with either the day or the month first.
START = datetime(2024, 3, 1, 23, 40)
ALL = list(range(40))


def plant():
    return Anything(spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(0, 1, (1,)))


@pytest.fixture
def read(tmp_path):
    """A function that saves a list of CSV lines or a dict of arrays, and reads that file as a log."""

    def read_log(given, env=plant, limits=(), **options):
        if isinstance(given, dict):
            path = tmp_path / "plant.npz"
            np.savez(path, **given)
        else:
            path = tmp_path / "plant.csv"
            path.write_text("\n".join(given) + "\n", encoding="utf-8")
        costs = [limit.as_cost() for limit in limits]
        with contextlib.closing(adapt(env, None, costs, **options)) as environment:
            return log_reader.read(path, environment, 10**6)

    return read_log


def sequences(log):
    """The unbroken sequences of step numbers. Also checks that each transition leads to the next of them."""
    numbers = log.steps.observation.parts[0][:, 0]
    goes_on = ~log.steps.truncated & ~log.steps.terminated
    np.testing.assert_array_equal(log.steps.next_observation.parts[0][goes_on, 0], np.roll(numbers, -1)[goes_on])
    np.testing.assert_array_equal(log.followed, goes_on | log.steps.terminated)
    return [part.tolist() for part in np.split(numbers, np.flatnonzero(log.steps.starts)[1:])]


def iso(number):
    return f"{START + number * MINUTE}"


def export(numbers, stamp=iso, header="Timestamp"):
    """The lines of a CSV file with these steps. Each row starts with `stamp(number)`, under the given `header`."""
    return [f"{header},obs,action", *(f"{stamp(number)},{number},0.5" for number in numbers)]


def formatted(pattern):
    return lambda number: f"{START + number * MINUTE:{pattern}}"


def serial(number):
    """The step's time as a spreadsheet stores it, in days."""
    return (START + number * MINUTE - datetime(1899, 12, 30)) / timedelta(days=1)


CLOCKS = {
    "ISO": ("Timestamp", iso),
    "ISO in UTC": ("time_utc", formatted("%Y-%m-%dT%H:%M:%S.000Z")),
    "offset": ("DateTime", formatted("%Y-%m-%dT%H:%M:%S-03:30")),
    "day first": ("Time", formatted("%d/%m/%Y %H:%M")),
    "month first": ("Time", formatted("%m/%d/%Y %I:%M:%S %p")),
    "short year": ("Time", formatted("%m/%d/%y %I:%M%p")),
    "short year first": ("Time", formatted("%y-%m-%d %H:%M")),
    "German": ("Zeitstempel", formatted('"%d.%m.%Y %H:%M:%S,000"')),
    "month by name": ("Time", formatted("%d-%b-%y %H:%M:%S")),
    "in words": ("Time", formatted('"%A, %B %d, %Y %I:%M %p"')),
    "midnight without a time": ("Time", lambda number: iso(number).removesuffix(" 00:00:00")),
    "compact": ("Time", formatted("%Y%m%d%H%M%S")),
    "two columns": ("Date,Time", formatted("%d.%m.%Y,%H:%M:%S")),
    "two columns of serials": ("Date,Time", lambda number: f"{serial(number) // 1:.0f},{serial(number) % 1:.8f}"),
    "unnamed": ("", iso),
    "serial": ("Date", lambda number: f"{serial(number):.6f}"),
    "epoch": ("timestamp", lambda number: 1709336400 + 60 * number),
    "epoch in nanoseconds": ("ts", lambda number: (1709336400 + 60 * number) * 10**9),
    "elapsed": ("t [s]", lambda number: f"{0.1 * number:.1f}"),
    "jitter": ("Elapsed time (s)", lambda number: f"{number + 0.1 * np.sin(7 * number):.4f}"),
    "duration": ("elapsed", lambda number: f"0 days 00:00:{number:02}"),
    "step": ("step", str),
}


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("arrangement", ["newest first", "shuffled"])
def test_rows_are_ordered_by_time_without_duplicates_and_broken_at_a_gap(clock, arrangement, read):
    numbers = [*range(39, 33, -1), *range(29, 9, -1), *range(14, -1, -1)]
    if arrangement == "shuffled":
        numbers = np.random.default_rng(0).permutation(numbers).tolist()
    header, stamp = CLOCKS[clock]
    log = read(export(numbers, stamp, header))
    assert sequences(log) == [ALL[:30], ALL[34:]]
    assert "Used 36 of the 41 rows" in log.summary and "5 rows in duplicate" in log.summary


@pytest.mark.parametrize("numbers", [ALL, ALL[::-1]])
def test_a_time_of_day_runs_on_past_midnight(numbers, read):
    assert sequences(read(export(numbers, formatted("%H:%M")))) == [ALL]


def test_exports_that_overlap_are_one_sequence(read):
    assert sequences(read([*export(ALL[20:]), "Exported by the night shift", *export(ALL[:25])])) == [ALL]


def berlin(number):
    """Every ten minutes, through the night on which 03:00 CEST became 02:00 CET."""
    moment = datetime(2024, 10, 26, 22, tzinfo=UTC) + 10 * number * MINUTE
    is_summer = moment < datetime(2024, 10, 27, 1, tzinfo=UTC)
    return moment.astimezone(timezone(2 * 60 * MINUTE, "CEST") if is_summer else timezone(60 * MINUTE, "CET"))


@pytest.mark.parametrize("zone", ["%z", " %Z", ""])
@pytest.mark.parametrize("numbers", [ALL, ALL[::-1], ALL[::6]], ids=["oldest first", "newest first", "hourly"])
def test_the_hour_that_daylight_saving_repeats_is_read_twice(zone, numbers, read):
    log = read(export(numbers, lambda number: f"{berlin(number):%Y-%m-%d %H:%M:%S{zone}}"))
    assert sequences(log) == [sorted(numbers)]


def test_a_repeated_hour_that_was_sorted_by_local_time_is_left_out(read):
    header, *rows = export(ALL, lambda number: f"{berlin(number):%Y-%m-%d %H:%M}")
    assert sequences(read([header, *sorted(rows)])) == [ALL[:12], ALL[24:]]


def test_exports_that_overlap_by_that_hour_are_not_taken_for_a_change_of_the_clocks(read):
    def utc(number):
        return f"{berlin(number).astimezone(UTC):%Y-%m-%d %H:%M}"

    assert sequences(read(export(ALL[:30] + ALL[24:], utc))) == [ALL]


@pytest.mark.parametrize("header", ["time", "step"])
@pytest.mark.parametrize("numbers", [ALL, ALL[::-1]])
def test_a_clock_that_restarts_begins_an_episode(header, numbers, read):
    assert sequences(read(export(numbers, lambda number: number % 15, header))) == [ALL[:15], ALL[15:30], ALL[30:]]


def test_episodes_that_start_alike_keep_their_first_rows(read):
    rows = ["step,obs,action", "0,0,0", "1,1,0", "2,2,0", "0,0,0", "1,5,0", "2,6,0"]
    assert sequences(read(rows)) == [[0, 1, 2], [0, 5, 6]]


def test_exports_may_overlap_although_the_clock_restarts(read):
    rows = [*export(ALL[:35], lambda number: number % 15), *export(ALL[20:], lambda number: number % 15)]
    assert sequences(read(rows)) == [ALL[:15], ALL[15:30], ALL[30:]]


def test_a_step_that_restarts_beside_a_running_time_begins_an_episode(read):
    log = read(export(ALL[::-1], lambda number: f"{iso(number)},{number % 20}", "time,step"))
    assert sequences(log) == [ALL[:20], ALL[20:]]


def test_a_step_orders_rows_whose_times_are_rounded(read):
    assert sequences(read(export(ALL[::-1], lambda number: f"{iso(number // 6)},{number}", "time,step"))) == [ALL]


@pytest.mark.parametrize("header", ["episode,time", "episode,remark"])
def test_interleaved_episodes_are_taken_apart(header, read):
    numbers = np.arange(40).reshape(2, 20).T.ravel().tolist()
    log = read(export(numbers, lambda number: f"unit {number // 20},{number % 20}", header))
    assert sequences(log) == [ALL[:20], ALL[20:]]


def test_a_label_that_is_used_again_does_not_join_two_episodes(read):
    log = read(export(ALL, lambda number: number // 10 % 2, "episode"))
    assert sequences(log) == [ALL[:10], ALL[10:20], ALL[20:30], ALL[30:]]


@pytest.mark.parametrize(
    ("header", "other"),
    [
        ("T", lambda number: 400 - number),
        ("step", lambda number: 3 - number // 15),
        ("residence time", lambda number: 7 * number % 11),
        ("Exported", lambda number: iso(0)),
        ("time", lambda number: ""),
        ("Status", lambda number: ("Running", "Stopped", "Alarm", "OK")[number % 4]),
        ("pump status", lambda number: int(number > 35)),
        ("steam quality", lambda number: 90 + number % 3),
        ("mode", lambda number: "Max" if number > 35 else "Auto"),
        ("aggregate", lambda number: "Average"),
        ("level,level quality", lambda number: "Bad,Bad" if number == 7 else "1,Good"),
        ("level,Quality,flow,Quality", lambda number: "1,Bad,2,Good"),
    ],
)
def test_other_columns_neither_order_rows_nor_remove_them(header, other, read):
    assert sequences(read(export(ALL, other, header))) == [ALL]


@pytest.mark.parametrize("cell", ["Off", "Bad", "I/O Timeout", "", "NaN", "#N/A", "inf", "-9999", "-999.25", "3.4e38"])
@pytest.mark.parametrize("header", ["time", "remark"])
def test_a_missing_reading_breaks_the_sequence(cell, header, read):
    rows = export(ALL, str, header)
    rows[11] = f"10,{cell},0.5"
    rows[21] = f"20,20,{cell}" if cell != "Off" else "20,20,7"
    log = read(rows)
    assert sequences(log) == [ALL[:10], ALL[11:20], ALL[21:]]
    assert "Used 38 of the 40 rows" in log.summary and "line 12, column 2 (obs)" in log.summary


def test_a_number_that_looks_like_a_code_is_kept_where_it_is_meant(read):
    assert sequences(read(export(range(9990, 10010)))) == [list(range(9990, 10010))]
    ranged = read(export([1, 9999, 2], str, "remark"), lambda: Anything(spaces.Box(0, 9999), spaces.Box(0, 1)))
    assert sequences(ranged) == [[1, 9999, 2]]
    log = read(["obs,action,reward,terminated", "0,0,1,0", "1,0,-9999,0", "2,0,Bad,0", "3,0,-9999,1"])
    np.testing.assert_array_equal(log.steps.rewards_and_costs[:, 0], [1, np.nan, np.nan, -9999])


def test_off_is_zero_in_the_column_of_a_switch(read):
    rows = ["time,obs,action,done", "0,0,Off,", "1,1,ON,", "2,2,-9999,", "3,3,on,true", "Average,1.5,0.67,"]
    log = read(rows, lambda: Anything(spaces.Box(0, 9), spaces.Discrete(2)))
    assert sequences(log) == [[0, 1], [3]] and log.steps.action[0].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("header", "good", "bad"),
    [
        ("Quality", "Good", "Bad"),
        ("Quality", "Good", "Scan Off"),
        ("obs_quality", "GoodLocalOverride", "UncertainLastUsableValue"),
        ("Status", "", "Comm Fail"),
        ("OPC Quality", "192", "24"),
        ("StatusCode", "0", "2147483648"),
        ("quality", "0", "1"),
        ("quality", "1", "0"),
        ("valid", "True", "False"),
        ("anything", "Good", "Bad"),
    ],
)
def test_a_row_of_bad_quality_breaks_the_sequence(header, good, bad, read):
    log = read(export(ALL, lambda number: bad if number in (10, 11) else good, header))
    assert sequences(log) == [ALL[:10], ALL[12:]] and "2 rows of bad quality" in log.summary


def test_a_good_row_replaces_a_bad_one_at_the_same_time(read):
    assert sequences(read([*export(ALL[:10]), f"{iso(10)},Bad,0.5", *export(ALL[8:])])) == [ALL]


@pytest.mark.parametrize(
    ("header", "stamp"), [("Time", iso), ("number of row", str), ("episode", lambda _: "A"), ("remark", lambda _: "")]
)
def test_units_and_summaries_are_not_data(header, stamp, read):
    names, *rows = export(ALL, stamp, header)
    log = read([names, "-,°C,0-100%", *rows, "", "Average,19.5,0.5", "Std. Dev.,11.7,0", "Max:,39,0.5"])
    assert sequences(log) == [ALL]
    assert "Used 40 of the 43 rows" in log.summary and "line 2 as units" in log.summary


def test_lines_are_counted_as_an_editor_does(read):
    rows = ["A title", "", "obs,action,remark", '0,0,"two\nlines"', "", "Bad,0,", "2,0,"]
    assert "line 7, column 1" in read(rows).summary


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*export(ALL), f"{iso(7)},99,0.5"], "line 9 and line 42 of .* differ, but both have Timestamp .* 23:47:00"),
        ([*export(ALL, str), "7,99,0.5"], "line 9 and line 42"),
        (export(ALL, lambda number: iso(number // 2)), "line 2 and line 3 .* column named episode"),
        (export(ALL, lambda number: f"{('01/02', '02/01')[number // 20]}/2024 8:{number:02}"), "day or the month"),
        (export(ALL, lambda number: f"{('13/02', '02/13')[number // 20]}/2024 8:{number:02}"), "line 22, .* month f"),
        (export(ALL, lambda number: iso(number) + ("Z" if number >= 20 else "")), "line 22, .* with a time zone"),
        (export(ALL, lambda number: number**2), "not evenly spaced"),
        (export(ALL, lambda number: f"shift {number}"), "line 2, column 1 .* cannot be read as a time"),
        (export(ALL, lambda number: f"{iso(number)},{iso(2 * number)}", "Time,Time"), "all tags at the same times"),
        (export(ALL, lambda number: number % 2, "quality"), "which quality code is good"),
        (export(ALL, lambda number: -5 if number == 9 else "", "reward"), "line 2, .* either zero or unknown"),
        (export(ALL, lambda number: "Bad", "quality"), "no steps in it. It has 40 rows of bad quality"),
    ],
)
def test_what_is_ambiguous_is_refused_by_its_line(rows, message, read):
    with pytest.raises(tether.TetherError, match=message):
        read(rows)


def test_an_order_of_day_and_month_that_changes_nothing_is_not_refused(read):
    log = read(export(ALL, lambda number: f"0{1 + number // 20}/03/2024 8:{number:02}"))
    assert sequences(log) == [ALL[:20], ALL[20:]]


def test_a_break_does_not_turn_a_time_limit_into_a_failure(read):
    rows = ["time,obs,action,done", "0,0,0,0", "1,Bad,0,0", "3,3,0,0", "4,4,0,1", "5,5,0,0", "6,6,0,1"]
    assert read(rows, max_episode_steps=5).steps.terminated.tolist() == [0, 0, 0, 0, 1]


def test_no_cost_is_computed_across_a_break_or_from_a_missing_reading(read):
    rows = ["time,obs,action,heat", "0,0,0,140", "1,1,0.25,Bad", "2,2,0.5,-9999", "9,9,1,100", "10,10,0.5,100"]
    costs = "heat > 130", "abs(action[0] - previous_action[0])", "next_obs[0]"
    limits = [tether.Limit(f"limit{number}", at_most=1, cost=cost) for number, cost in enumerate(costs)]
    expected = [[1, np.nan, np.nan, 0, 0], [0, 0.25, 0.25, np.nan, 0.5], [1, 2, np.nan, 10, np.nan]]
    np.testing.assert_array_equal(read(rows, limits=limits).steps.rewards_and_costs[:, 1:].T, expected)


def test_the_row_before_a_gap_has_no_final_value(read):
    rows = ["time,obs,action,next_obs,truncated", "0,0,0,1,0", "1,1,0,2,0", "7,7,0,8,0", "8,8,0,9,1"]
    log = read(rows, limits=[tether.Limit("filled", at_least=10, of="final", cost="next_obs[0]")])
    assert log.steps.rewards_and_costs[:, 1].tolist() == [0, 0, 0, 1]


def test_one_value_that_recurs_beyond_the_bounds_is_a_code(read):
    readings = [number + 0.5 for number in ALL]
    rows = export([*readings[:10], -1, -1, -1, -1, *readings[10:]], lambda _: "", "remark")
    log = read(rows, lambda: Anything(spaces.Box(0, 99), spaces.Box(0, 1)))
    assert sequences(log) == [readings[:10], readings[10:]]


def test_a_row_with_its_own_next_observation_is_whole_before_a_gap(read):
    log = read(["time,obs,action,next_obs,terminated", "0,0,0,1,0", "1,1,0,2,0", "7,7,0,8,0", "8,8,0,9,0"])
    assert log.followed.tolist() == [1, 1, 1, 0] and log.steps.truncated.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("kind", ["datetime64[s]", "timedelta64[s]", float, str, bytes])
def test_arrays_are_put_in_order_and_screened_too(kind, read):
    numbers = np.array([*range(39, 33, -1), *range(29, 9, -1), *range(14, -1, -1)])
    times = np.datetime64(START, "s") + 60 * numbers if kind in (str, bytes) else 60 * numbers
    observations = np.select([numbers == 3, numbers == 20], [np.nan, -9999], numbers).astype(np.float32)
    arrays = {"timestamps": times.astype(kind), "observations": observations, "actions": np.zeros(len(numbers))}
    log = read({**arrays, "quality": np.where(numbers == 25, "Bad", "Good"), "seed": np.array(3)})
    assert sequences(log) == [ALL[:3], ALL[4:20], ALL[21:25], ALL[26:30], ALL[34:]]


def test_pandas_is_imported_only_when_a_log_is_read():
    code = "import sys, tether.storage.logs.log_reader; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
