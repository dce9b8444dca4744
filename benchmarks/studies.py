"""What studies find and what they cost.

    python -m benchmarks.studies [price] [cores] [swimmer]

Nothing else should run beside `cores`.
"""

import os
import subprocess
import sys
import tempfile
import time

import tether
from benchmarks import records
from benchmarks.tasks import Tabular

_PROBLEM, _SHARES = 2, (0.7, 0.85, 1, 1.15, 1.3)
_IN_TURN = """
import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import tether
for seed in range(4):
    tether.train("Pendulum-v1", tether.PPO(), steps=300_000, seed=seed, out="{0}/" + str(seed))
"""
_AT_ONCE = 'import tether; tether.sweep("Pendulum-v1", tether.PPO(), steps=300_000, seeds=4, out="{0}", progress=False)'


def price(out):
    """The first of a tabular problem's two limits is varied, and the other is left out."""
    problem = Tabular(_PROBLEM)
    levels, rows = [round(share * problem.limits[0], 2) for share in _SHARES], []
    vary, arguments = {"limits.first": levels}, {"problem": _PROBLEM}
    study = tether.sweep(Tabular, vary=vary, seeds=1, env_args=arguments, steps=600_000, out=out)
    for level, run in zip(levels, study.runs, strict=True):
        best, earned = problem.optimum([level, 1e9])[0], run.evaluation.mean_return
        rows.append(
            [level, f"{earned:.3f}", f"{best:.3f}", f"{earned / best:.1%}", run.evaluation.verdicts["first"].status]
        )
    return {"rows": rows}, records.table(["Limit", "Drawn", "Linear program", "Share", "Verdict"], rows)


def cores(out):
    def seconds(script, name):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script.format(os.path.join(out, name))], check=True)
        return time.perf_counter() - start

    tether.train("Pendulum-v1", tether.PPO(), steps=300_000, callback=lambda _: True)
    in_turn, at_once = seconds(_IN_TURN, "turn"), seconds(_AT_ONCE, "once")
    words = f"Four runs take {at_once:.0f} s as a sweep and {in_turn:.0f} s in turn: **{at_once / in_turn:.2f}×**."
    return {"in_turn": in_turn, "at_once": at_once}, words


def swimmer(out):
    start = time.perf_counter()
    study = tether.tune("Swimmer-v4", steps=150_000, trials=14, seeds=5, out=out, progress=True)
    minutes = (time.perf_counter() - start) / 60
    lines = [*study.findings, f"It took {minutes:.0f} minutes."]
    return {"findings": study.findings, "minutes": minutes}, "\n".join(f"> {line}" for line in lines)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["price", "cores", "swimmer"]:
        with tempfile.TemporaryDirectory() as scratch:
            result, text = globals()[name](scratch)
        records.drop("studies", lambda stored, name=name: stored["name"] == name)
        records.append("studies", stored := {"name": name, **result, **records.circumstances()})
        records.publish(f"studies: {name}", text, [stored])
