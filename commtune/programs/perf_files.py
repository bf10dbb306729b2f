"""The benchmark's result files: the records of `-Z json` and `-Z csv`, and the report of `-J`."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from commtune.errors import InputError
from commtune.files import parse_json
from commtune.programs.perf_result import (
    PerfResult,
    Placement,
    RankLine,
    collective_name,
    placement,
)

CSV_HEADER = re.compile(r'\bcollective"? ?([,;\t|]).*\binplace\b', re.IGNORECASE)

_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError)
_Record = Mapping[str, Any]


def read_json_output(text: str) -> PerfResult:
    lines = [line for line in text.splitlines() if line.strip()]
    one_per_line = '"inPlace"' in lines[0] and lines[0].lstrip().startswith("{")
    documents, torn = [], ""
    try:
        for part in lines if one_per_line else [text]:
            documents.append(parse_json(part, "the file is cut short or damaged"))
    except InputError as error:
        if not re.search(r'"(inPlace|start_time|nccl_version)"', text):
            raise InputError(str(error).partition(": ")[2]) from None
        torn = str(error)
    if len(documents) == 1 and isinstance(documents[0], list):
        documents = documents[0]
    if len(documents) == 1 and isinstance(documents[0], dict) and "results" in documents[0]:
        try:
            return _report(documents[0])
        except _MALFORMED as error:
            raise _malformed("the report", error) from None
    return _records(((f"record {i}", record) for i, record in enumerate(documents, 1)), torn)


def read_csv_output(text: str) -> PerfResult:
    lines = text.splitlines()
    start, header = next((i, m) for i, line in enumerate(lines) if (m := CSV_HEADER.search(line)))
    try:
        table = [
            (f"line {number}", fields)
            for number, cells in enumerate(
                csv.reader(lines[start:], delimiter=header[1]), start + 1
            )
            if (fields := _without_margins(cells))
        ]
    except csv.Error as error:
        raise InputError(f"not valid CSV: {error}") from None
    names = [name.lower().lstrip("#") for name in table[0][1]]
    body = [(where, fields) for where, fields in table[1:] if fields != table[0][1]]
    # An MPI build writes a node count that its header does not name.
    if "ranks" in names and body and len(body[0][1]) == len(names) + 1:
        names.insert(names.index("ranks"), "nodes")
    torn = f"{body.pop()[0]} is cut short" if body and len(body[-1][1]) < len(names) else ""

    def records() -> Iterator[tuple[str, _Record]]:
        for where, fields in body:
            if len(fields) != len(names):
                raise InputError(f"{where} has {len(fields)} fields instead of {len(names)}")
            yield where, dict(zip(names, fields, strict=True))

    return _records(records(), torn)


def _without_margins(cells: list[str]) -> list[str]:
    """A spreadsheet pads rows with empty cells."""
    filled = [index for index, cell in enumerate(cells) if cell.strip()]
    return [cell.strip() for cell in cells[filled[0] : filled[-1] + 1]] if filled else []


def _records(records: Iterable[tuple[str, _Record]], torn: str) -> PerfResult:
    """Each placement is a record; a size's in-place record follows its out-of-place one."""
    result = PerfResult(runs=1)
    rows: list[tuple[tuple[str, int, str, str], list[Placement | None]]] = []
    counts = set()
    for where, written in records:
        try:
            record = {key.lower(): value for key, value in written.items()}
            name = collective_name(record.get("name") or record["collective"])
            if not re.fullmatch(r"[a-z_0-9]+", name):
                raise ValueError(f"{name!r} is not a collective")
            key = (name, int(record["size"]), str(record["type"]), str(record["redop"]))
            half = placement(record["time"], record["algbw"], record["busbw"], record["wrong"])
            in_place = {0: False, 1: True}[int(record["inplace"])]
            counts.add(int(record.get("ranks") or record["gpus"]))
        except _MALFORMED as error:
            raise _malformed(where, error) from None
        if not (in_place and rows and rows[-1][0] == key and rows[-1][1][1] is None):
            rows.append((key, [None, None]))
        rows[-1][1][in_place] = half
    if rows and rows[0][1][1] and not rows[-1][1][1]:
        torn = torn or f"the in-place result for {rows[-1][0][1]} bytes is missing"
    for (name, size, dtype, redop), (first, second) in rows:
        result.add_row(size, dtype, first, second, redop=redop, collective=name)
    names = {row.collective for row in result.rows}
    result.collective = names.pop() if len(names) == 1 else None
    result.ranks = counts.pop() if len(counts) == 1 else None
    return result.conclude(truncated=torn)


def _report(report: _Record) -> PerfResult:
    """`env` holds the whole environment, secrets included, and is never read."""
    config = report["config"]
    devices = config.get("devices", [])
    result = PerfResult(
        runs=1,
        collective=collective_name(report["args"][0]),
        # It lists one device per process.
        ranks=len(devices) * int(config["nthreads"]) * int(config["ngpus"]) or None,
        graph_launches=int(config.get("graph", 0)),
        rank_lines=[
            RankLine(
                int(device["rank"]),
                str(device["hostname"]),
                int(device["pid"]),
                int(device["device"]),
                str(device["device_hex"]),
                str(device["device_info"]).strip(),
            )
            for device in devices
        ],
    )
    for entry in report["results"]:
        halves = [entry.get("out_of_place"), entry.get("in_place")]
        result.cpu_time |= any("cpu_time" in half for half in halves if half)
        first, second = (
            placement(h.get("time", h.get("cpu_time")), h["alg_bw"], h["bus_bw"], h["nwrong"])
            if h
            else None
            for h in halves
        )
        size, dtype, redop = int(entry["size"]), str(entry["type"]), str(entry["redop"])
        result.add_row(size, dtype, first, second, redop=redop, collective=result.collective)
    bounds = report.get("out_of_bounds")
    slow = str(report.get("average_bus_bandwidth", {}).get("okay")).lower() == "false"
    return result.conclude(
        wrong=f"Out of bounds values : {int(bounds['count'])}"
        if bounds and bounds["count"]
        else "",
        failed="the average bus bandwidth is below NCCL_TESTS_MIN_BW" if slow else "",
        truncated="" if bounds else "the report ends before `out_of_bounds`",
    )


def _malformed(where: str, error: Exception) -> InputError:
    problem = f"it has no valid {error}" if isinstance(error, KeyError) else str(error)[:200]
    return InputError(f"{where} is not as rccl-tests writes it: {problem}")
