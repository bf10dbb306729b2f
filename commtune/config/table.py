"""CSV files as spreadsheets save them."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from commtune.errors import InputError
from commtune.files import read_text
from commtune.units import MIB, parse_size

MAX_BYTES = 32 * MIB
_TITLE_LINES = 20


@dataclass(frozen=True)
class TableRow:
    place: str  # the file and the line
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells[column]

    def size(self, column: str) -> int:
        try:
            return parse_size(self[column])
        except InputError as error:
            raise InputError(f"{self.place}: {column}: {error}") from None

    def positive(self, column: str) -> float:
        try:
            if 0 < (value := float(self[column])) < math.inf:
                return value
        except ValueError:
            pass
        problem = f"{self[column]!r} is not a positive number written like 1234.5"
        raise InputError(f"{self.place}: {column}: {problem}")


def read_table(path: Path, columns: Sequence[str]) -> list[TableRow]:
    """The rows under the header that has these columns, in any order and letter case."""
    lines = list(io.StringIO(read_text(path, MAX_BYTES), newline=None))
    try:
        for start, line in enumerate(lines[:_TITLE_LINES]):
            for delimiter in ",;\t":
                header = _names(
                    next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                )
                if set(columns) <= set(header):
                    return _rows(path, lines, start, delimiter, header, columns)
    except csv.Error as error:
        raise InputError(f"{path}: {error}") from None
    raise InputError(f"{path}: found no header with the columns {', '.join(columns)}")


def _names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower().replace(" ", "_") for cell in cells]


def _rows(
    path: Path,
    lines: list[str],
    start: int,
    delimiter: str,
    header: list[str],
    columns: Sequence[str],
) -> list[TableRow]:
    for column in columns:
        if header.count(column) > 1:
            raise InputError(f"{path}: the column {column} appears twice")
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    rows = []
    for cells in reader:
        place = f"{path}, line {start + 1 + reader.line_num}"
        if not "".join(cells).strip() or _names(cells) == header:
            continue
        row = dict(zip(header, map(str.strip, cells), strict=False))
        if "".join(cells[len(header) :]).strip() or not row.keys() >= set(columns):
            raise InputError(f"{place}: {len(cells)} cells under {len(header)} columns")
        rows.append(TableRow(place, row))
    if not rows:
        raise InputError(f"{path}: no rows under the header")
    return rows
