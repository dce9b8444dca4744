"""Judges one policy or controller over a grid of environment arguments, and says where each limit stops being met."""

import contextlib
import itertools
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from tether.envs import working_folder
from tether.envs.catalogue import adapt
from tether.evaluation.evaluation import Evaluation
from tether.limits.limit import Limit
from tether.report import page
from tether.report.charts import NEUTRAL, Chart, Curve, judged_points, level
from tether.report.wording import cost, number
from tether.runs.controllers import as_contender
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.storage.argument_labels import labelled, needs_label
from tether.studies import design

NAME = "vary.html"
Cell = tuple[design.Table, Evaluation]


@dataclass(frozen=True)
class Grid:
    """The first argument that is varied runs along each chart, and the rest tell its curves apart."""

    cells: list[Cell]
    limits: Sequence[Limit]
    numbered: Sequence[str] = ()  # the arguments whose values are text, and so are shown by number

    @staticmethod
    def judged(
        controller: Any,
        env: Any,
        limits: tuple[Limit, ...],
        arguments: Mapping[str, Any],
        vary: Mapping[str, list[Any]],
        options: EvaluationOptions,
        against: Any,
        tell: Callable[[str], None],
    ) -> "Grid":
        variants = design.grid(vary)
        named = design.grid({key: labelled(values) for key, values in vary.items()})
        for changes, name in zip(variants, named, strict=True):
            with (
                working_folder.kept(),
                design.blaming(name),
                contextlib.closing(adapt(env, {**arguments, **changes}, (), options.simulator)) as made,
            ):
                as_contender(controller, made, options.sample)
        cells = []
        for place, (changes, name) in enumerate(zip(variants, named, strict=True), 1):
            tell(f"judging {place} of {len(variants)}: {design.label(name)}")
            with working_folder.kept(), design.blaming(name):
                evaluation = evaluate_with_options(controller, env, limits, {**arguments, **changes}, options, against)
            cells.append((name, evaluation))
        return Grid(cells, limits, [key for key, values in vary.items() if any(map(needs_label, values))])

    @property
    def rows(self) -> list[list[tuple[str, str]]]:
        """A header and then each cell, as texts with their verdicts."""
        compared = self.cells[0][1].against is not None
        names = [*self.cells[0][0], "return", *(limit.name for limit in self.limits), *["against"] * compared]
        rows = [[(name, "") for name in names]]
        for changes, evaluation in self.cells:
            row = [*((design.shown(value), "") for value in changes.values()), (number(evaluation.mean_return), "")]
            for limit in self.limits:
                verdict = evaluation.verdicts[limit.name]
                row.append((f"{cost(verdict.mean, limit)} {verdict.status}", verdict.status))
            rows.append(row + ([(evaluation.against.status, "")] if evaluation.against else []))
        return rows

    @property
    def _along(self) -> str:
        return next(iter(self.cells[0][0]))

    @property
    def _numeric(self) -> bool:
        return all(isinstance(changes[self._along], numbers.Real) for changes, _ in self.cells)

    def _lines(self) -> dict[str, list[Cell]]:
        lines = defaultdict[str, list[Cell]](list)
        for cell in sorted(self.cells, key=lambda cell: cell[0][self._along]) if self._numeric else self.cells:
            lines[design.label({key: x for key, x in cell[0].items() if key != self._along})].append(cell)
        return lines

    @property
    def findings(self) -> list[str]:
        found = []
        for limit, (others, line) in itertools.product(self.limits, self._lines().items()):
            stretches = []
            for status, cells in itertools.groupby(line, lambda cell, name=limit.name: cell[1].verdicts[name].status):  # type: ignore[misc]
                values = [design.shown(changes[self._along]) for changes, _ in cells]
                span = (
                    f"from {values[0]} to {values[-1]}" if self._numeric and values[1:] else f"at {', '.join(values)}"
                )
                stretches.append(f"{status} {span}")
            found.append(
                f"{limit.name}, along {self._along}{f' with {others}' * bool(others)}: {'; '.join(stretches)}."
            )
        found += [f"The values of {name} are numbered as they were given to --vary." for name in self.numbered]
        return found

    def __str__(self) -> str:
        widths = [max(len(text) for text, _ in column) for column in zip(*self.rows, strict=True)]
        table = [
            "  ".join(f"{x:{width}}" for (x, _), width in zip(row, widths, strict=True)).rstrip() for row in self.rows
        ]
        return "\n".join([*table, *self.findings])

    def as_json(self) -> list[dict[str, Any]]:
        return [{"env_args": changes, **evaluation.as_json()} for changes, evaluation in self.cells]

    def write(self, out: Path, title: str) -> None:
        page.write("grid.html", out, grid_of=self, name=title, charts=[self._chart(x) for x in (*self.limits, None)])

    def _chart(self, limit: Limit | None) -> Chart:
        curves = [level("limit", limit.level)] if limit else []
        for (others, line), colour in zip(self._lines().items(), itertools.cycle(NEUTRAL)):
            x = np.array(
                [changes[self._along] for changes, _ in line] if self._numeric else range(1, len(line) + 1), float
            )
            verdicts = [evaluation.verdicts[limit.name] for _, evaluation in line] if limit else []
            points = [(v.mean, v.lower, v.upper) for v in verdicts] or [_return_and_interval(x) for _, x in line]
            y, *span = np.transpose(points)
            curves += [
                Curve(others, x, y, colour, span=np.array(span)),
                *judged_points(x, y, [v.status for v in verdicts]),
            ]
        axis = self._along if self._numeric else f"{self._along}, by its place in the list"
        bars = "the verdicts' bounds" if limit else "Student's 95% intervals over episodes"
        note = f"Against {axis}. Bars are {bars}."
        return Chart(f"{limit.name}: {limit.demand}" if limit else "Return", note, curves, "", from_zero=False)


def _return_and_interval(evaluation: Evaluation) -> tuple[float, float, float]:
    """The mean return, and the ends of Student's interval. A single episode has none."""
    mean = evaluation.mean_return
    count = len(evaluation.returns)
    margin = stats.t.isf(0.025, count - 1) * stats.sem(evaluation.returns) if count > 1 else np.inf
    return mean, mean - margin, mean + margin
