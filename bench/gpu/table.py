"""Lays out the figures of run.py as a Markdown table, and writes it into the docs."""

from pathlib import Path
from typing import Literal, NamedTuple

from bench.gpu.limits import Limits, Work

DOCS_PAGE = Path(__file__).resolve().parents[2] / "docs" / "gpu.md"
START_MARKER = "<!-- bench.gpu.run: start -->"
END_MARKER = "<!-- bench.gpu.run: end -->"

Figures = dict[str, float]  # one column's seconds and counts, by name


class Speed(NamedTuple):
    """A row that shows a time as tokens/s."""

    name: str
    work: Work
    tokens: int
    offline_name: str | None = None  # the figure of which it also shows its share

    def cell(self, figures: Figures, limits: Limits) -> str:
        seconds = figures[self.name]
        shares = limits.share(self.work, seconds)
        if self.offline_name and self.offline_name in figures:
            shares += f", {figures[self.offline_name] / seconds:.0%} of offline"
        return f"{self.tokens / seconds:,.0f} tokens/s ({shares})"

    def ratio(self, ours: float, baseline: float) -> str:
        return f"{baseline / ours:.2f}x the speed"


class Duration(NamedTuple):
    """A row that shows a time as it is."""

    name: str
    work: Work
    unit: Literal["ms", "µs"]

    def cell(self, figures: Figures, limits: Limits) -> str:
        seconds = figures[self.name]
        value = seconds * {"ms": 1e3, "µs": 1e6}[self.unit]
        return f"{value:,.1f} {self.unit} ({limits.share(self.work, seconds)})"

    def ratio(self, ours: float, baseline: float) -> str:
        return f"{ours / baseline:.2f} of the time"


class Count(NamedTuple):
    """A row that shows a number of requests."""

    name: str
    out_of: int

    def cell(self, figures: Figures, limits: Limits) -> str:
        return f"{figures[self.name]:.0f} of {self.out_of}"

    def ratio(self, ours: float, baseline: float) -> str:
        return ""


Row = Speed | Duration | Count


class Table:
    """A table with a column for each way of running the workloads.

    The first column is this checkout's. If there is a baseline, their ratio follows its column.
    """

    def __init__(self, columns: list[str], baseline: str | None, limits: Limits) -> None:
        self._columns = columns
        self._baseline = baseline
        self._limits = limits

        headings = ["Shape", "Workload"]
        for column in columns:
            headings.append(column)
            if column == baseline:
                headings.append("Ratio")
        self._lines = [headings, ["---"] * len(headings)]

    def add(self, shape_name: str, row: Row, results: dict[str, Figures]) -> None:
        """Adds a row. A figure that was not measured leaves its cell empty."""
        ours = results[self._columns[0]].get(row.name)
        cells = [shape_name, row.name]
        for column in self._columns:
            figures = results[column]
            cell = ""
            ratio = ""
            if row.name in figures:
                cell = row.cell(figures, self._limits)
                if ours is not None:
                    ratio = row.ratio(ours, figures[row.name])
            cells.append(cell)
            if column == self._baseline:
                cells.append(ratio)
        self._lines.append(cells)

    def markdown(self) -> str:
        return "\n".join(f"| {' | '.join(cells)} |" for cells in self._lines)


def docs_have_markers() -> bool:
    _, _, rest = DOCS_PAGE.read_text(encoding="utf-8").partition(START_MARKER)
    return END_MARKER in rest


def write_docs(text: str) -> None:
    """Replaces what lies between the page's markers."""
    before, _, rest = DOCS_PAGE.read_text(encoding="utf-8").partition(START_MARKER)
    _, _, after = rest.partition(END_MARKER)
    page = f"{before}{START_MARKER}\n\n{text}\n\n{END_MARKER}{after}"
    DOCS_PAGE.write_text(page, encoding="utf-8")
