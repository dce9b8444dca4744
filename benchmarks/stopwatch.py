"""Times a contender in steady state. Both Tether's runs and the peers' report through it."""

import json
import os
import time

# The variable in which whoever starts a contender notes the time. The system's own note may be a second out.
LAUNCHED = "BENCHMARK_LAUNCHED"


class Stopwatch:
    """Told the step count after each update. It lets `warm` updates pass, then times whole ones for `seconds`."""

    def __init__(self, seconds, warm=2):
        self._seconds, self._warm, self._marks = seconds, warm, []

    def mark(self, steps):
        """True once there has been enough."""
        self._marks.append((time.time(), steps))
        timed = self._marks[self._warm - 1 :]
        return len(timed) > 2 and timed[-1][0] - timed[0][0] >= self._seconds

    def report(self, **more):
        (start, first), (end, last) = self._marks[self._warm - 1], self._marks[-1]
        startup = self._marks[0][0] - float(os.environ.get(LAUNCHED, "nan"))
        print(json.dumps({"speed": (last - first) / (end - start), "startup": startup, **more}), flush=True)


def report_speed(steps, start):
    """Report work that was timed as a whole, from `start` on the clock `time.perf_counter`."""
    print(json.dumps({"speed": float(steps / (time.perf_counter() - start))}), flush=True)
