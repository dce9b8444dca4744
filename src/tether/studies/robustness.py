"""Evaluates one controller over a grid of environment arguments, and says where each limit stops being met."""

import contextlib
import itertools
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from tether.envs import working_folder
from tether.envs.catalogue import adapt
from tether.evaluation.evaluation import Evaluation
from tether.limits.limit import Limit
from tether.report import page
from tether.report.charts import NEUTRAL, Chart, Curve, level, verdict_points
from tether.report.wording import cost, number
from tether.runs.controllers import as_contender
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.storage.argument_labels import labelled, needs_label
from tether.studies import design, labels

NAME = "vary.html"


class Cell(NamedTuple):
    """One combination of the varied arguments, and the controller's evaluation there."""

    arguments: design.Table  # as they are shown, with a number in place of any text
    evaluation: Evaluation


class TableEntry(NamedTuple):
    text: str
    status: str = ""  # of the verdict that the entry shows, if it shows one


@dataclass(frozen=True)
class Grid:
    """A controller's evaluations at every combination of some environment arguments.

    The first argument that is varied is the x axis of each chart. Each combination of the others has its own curve.
    """

    cells: list[Cell]
    limits: Sequence[Limit]
    numbered: Sequence[str] = ()  # the arguments whose values are text, which may be secret and so is shown by number

    @staticmethod
    def evaluate(
        controller: Any,
        env: Any,
        limits: tuple[Limit, ...],
        arguments: Mapping[str, Any],
        vary: Mapping[str, list[Any]],
        options: EvaluationOptions,
        against: Any,
        report_progress: Callable[[str], None],
    ) -> "Grid":
        """Evaluate the controller with each combination of the values in `vary` added to the `arguments` of `env`."""
        env_args = [{**arguments, **changes} for changes in design.grid(vary)]
        shown_changes = design.grid({key: labelled(values) for key, values in vary.items()})
        variants = list(zip(env_args, shown_changes, strict=True))

        # Before any episode is played, check that every environment can be made and suits the controller.
        for cell_args, shown in variants:
            with (
                working_folder.restoring(),
                labels.naming_variant_in_errors(shown),
                contextlib.closing(adapt(env, cell_args, (), options.simulator)) as environment,
            ):
                as_contender(controller, environment, options.sample)

        cells = []
        for position, (cell_args, shown) in enumerate(variants, 1):
            report_progress(f"evaluating {position} of {len(variants)}: {labels.of_variant(shown)}")
            with working_folder.restoring(), labels.naming_variant_in_errors(shown):
                evaluation = evaluate_with_options(controller, env, limits, cell_args, options, against)
            cells.append(Cell(arguments=shown, evaluation=evaluation))
        numbered = [key for key, values in vary.items() if any(needs_label(value) for value in values)]
        return Grid(cells=cells, limits=limits, numbered=numbered)

    @property
    def rows(self) -> list[list[TableEntry]]:
        """The grid as a table: a header, and then a row for each cell."""
        first = self.cells[0]
        header = [*first.arguments, "return", *(limit.name for limit in self.limits)]
        if first.evaluation.against is not None:
            header.append("against")
        return [[TableEntry(name) for name in header], *(self._row_of(cell) for cell in self.cells)]

    def _row_of(self, cell: Cell) -> list[TableEntry]:
        evaluation = cell.evaluation
        row = [TableEntry(labels.of_value(value)) for value in cell.arguments.values()]
        row.append(TableEntry(number(evaluation.mean_return)))
        for limit in self.limits:
            verdict = evaluation.verdicts[limit.name]
            row.append(TableEntry(f"{cost(verdict.mean, limit)} {verdict.status}", verdict.status))
        if evaluation.against:
            row.append(TableEntry(evaluation.against.status))
        return row

    @property
    def findings(self) -> list[str]:
        """For each limit and each curve, a sentence on where along the x axis it has which verdict."""
        findings = []
        for limit in self.limits:
            for other_arguments, cells in self._cells_by_curve().items():
                where = f"along {self._x_argument}"
                if other_arguments:
                    where += f" with {other_arguments}"
                findings.append(f"{limit.name}, {where}: {self._describe_verdicts(limit, cells)}.")
        findings += [f"The values of {name} are numbered as they were given to --vary." for name in self.numbered]
        return findings

    def _describe_verdicts(self, limit: Limit, cells: Sequence[Cell]) -> str:
        """Write each span of equal verdicts along one curve, as in "likely from 2 to 4; violated at 6"."""
        spans = []
        for status, group in itertools.groupby(cells, key=lambda cell: cell.evaluation.verdicts[limit.name].status):
            values = [labels.of_value(self._x_value(cell)) for cell in group]
            if self._x_is_numeric and len(values) > 1:
                spans.append(f"{status} from {values[0]} to {values[-1]}")
            else:
                spans.append(f"{status} at {', '.join(values)}")
        return "; ".join(spans)

    def __str__(self) -> str:
        rows = self.rows
        widths = [max(len(entry.text) for entry in column) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            padded = [entry.text.ljust(width) for entry, width in zip(row, widths, strict=True)]
            lines.append("  ".join(padded).rstrip())
        return "\n".join([*lines, *self.findings])

    def as_json(self) -> list[dict[str, Any]]:
        return [{"env_args": cell.arguments, **cell.evaluation.as_json()} for cell in self.cells]

    def write(self, out: Path, title: str) -> None:
        """Write an HTML page with the findings, a chart for each limit and for the return, and the table."""
        charts = [self._limit_chart(limit) for limit in self.limits]
        charts.append(self._return_chart())
        page.write("grid.html", out, grid_of=self, name=title, charts=charts)

    def _limit_chart(self, limit: Limit) -> Chart:
        curves = [level("limit", limit.level)]
        for (label, cells), colour in zip(self._cells_by_curve().items(), itertools.cycle(NEUTRAL)):
            positions = self._x_positions(cells)
            verdicts = [cell.evaluation.verdicts[limit.name] for cell in cells]
            means = np.array([verdict.mean for verdict in verdicts])
            bounds = np.array([[verdict.lower for verdict in verdicts], [verdict.upper for verdict in verdicts]])
            curves.append(Curve(label, positions, means, colour, span=bounds))
            curves += verdict_points(positions, means, [verdict.status for verdict in verdicts])
        note = self._chart_note(bars="the verdicts' bounds")
        return Chart(f"{limit.name}: {limit.demand}", note, curves, "", from_zero=False)

    def _return_chart(self) -> Chart:
        curves = []
        for (label, cells), colour in zip(self._cells_by_curve().items(), itertools.cycle(NEUTRAL)):
            means = np.array([cell.evaluation.mean_return for cell in cells])
            margins = np.array([_margin_of_return(cell.evaluation) for cell in cells])
            bounds = np.array([means - margins, means + margins])
            curves.append(Curve(label, self._x_positions(cells), means, colour, span=bounds))
        note = self._chart_note(bars="Student's 95% intervals over episodes")
        return Chart("Return", note, curves, "", from_zero=False)

    def _chart_note(self, bars: str) -> str:
        axis = self._x_argument if self._x_is_numeric else f"{self._x_argument}, by its place in the list"
        return f"Against {axis}. Bars are {bars}."

    @property
    def _x_argument(self) -> str:
        return next(iter(self.cells[0].arguments))

    @property
    def _x_is_numeric(self) -> bool:
        return all(isinstance(self._x_value(cell), numbers.Real) for cell in self.cells)

    def _x_value(self, cell: Cell) -> Any:
        return cell.arguments[self._x_argument]

    def _x_positions(self, cells: Sequence[Cell]) -> np.ndarray:
        if self._x_is_numeric:
            return np.array([self._x_value(cell) for cell in cells], float)
        return np.arange(1, len(cells) + 1, dtype=float)

    def _cells_by_curve(self) -> dict[str, list[Cell]]:
        """The cells of each curve in order along the x axis, by the label of the other arguments."""
        ordered = sorted(self.cells, key=self._x_value) if self._x_is_numeric else self.cells
        curves = defaultdict[str, list[Cell]](list)
        for cell in ordered:
            others = {key: value for key, value in cell.arguments.items() if key != self._x_argument}
            curves[labels.of_variant(others)].append(cell)
        return curves


def _margin_of_return(evaluation: Evaluation) -> float:
    """Half the width of Student's 95% interval for the mean return. For a single episode it is infinite."""
    count = len(evaluation.returns)
    if count < 2:
        return np.inf
    return stats.t.isf(0.025, count - 1) * stats.sem(evaluation.returns)
