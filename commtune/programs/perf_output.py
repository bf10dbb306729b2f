"""Reading the output of rccl-tests and nccl-tests: text, JSON or CSV, told apart by content."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from commtune.errors import InputError
from commtune.programs.perf_files import CSV_HEADER, read_csv_output, read_json_output
from commtune.programs.perf_result import PerfResult, RankLine, Row, bus_factor
from commtune.programs.perf_text import MAX_LINE, read_table
from commtune.units import MIB, format_size

__all__ = ["PerfResult", "RankLine", "Row", "bus_factor", "parse_file", "parse_output"]

MAX_RESULT_FILE = 8 * MIB  # JSON and CSV are held in memory; text of any length is streamed
_OPENING_LINES = 20
_JSON = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*(\{|\]|$))')


def parse_output(lines: Iterable[str]) -> PerfResult:
    """Text never fails to parse. A malformed JSON or CSV file raises InputError."""
    rest = iter(lines)
    opening = []
    for line in islice(rest, _OPENING_LINES):
        opening.append(_unfenced(line))
        if len(line) > MAX_LINE:
            break
    starts = [line[:MAX_LINE] for line in opening]
    if _JSON.match("\n".join(starts)) and "".join(starts).strip():
        return read_json_output(_whole(chain(opening, rest)))
    if any(map(CSV_HEADER.search, starts)):
        return read_csv_output(_whole(chain(opening, rest)))
    return read_table(chain(opening, rest))


def parse_file(path: Path | str) -> PerfResult:
    """As `parse_output`, but a file that holds something else altogether is refused."""
    blank = True

    def lines() -> Iterator[str]:
        nonlocal blank
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            while line := file.readline(MAX_RESULT_FILE + 1):
                if len(line) > MAX_RESULT_FILE:
                    raise InputError(f"a line is over the limit of {format_size(MAX_RESULT_FILE)}")
                blank = blank and line.isspace()
                yield line

    try:
        result = parse_output(lines())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not result.runs and not blank:
        raise InputError(
            f"{path}: not the output of rccl-tests or nccl-tests; "
            "give its text, JSON or CSV output, as UTF-8 and uncompressed"
        )
    return result


def _unfenced(line: str) -> str:
    """Output is often copied from a ticket, with its Markdown fence."""
    return "" if line.startswith("```") else line


def _whole(lines: Iterable[str]) -> str:
    kept, size = [], 0
    for line in lines:
        size += len(line)
        if size > MAX_RESULT_FILE:
            limit = format_size(MAX_RESULT_FILE)
            raise InputError(f"larger than the limit of {limit} for JSON and CSV results")
        kept.append(_unfenced(line).rstrip("\r\n"))
    return "\n".join(kept)
