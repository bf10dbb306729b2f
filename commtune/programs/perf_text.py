"""The benchmark's table on standard output, read by its header, whatever is printed into it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from commtune.programs.perf_result import (
    COLLECTIVES,
    MAX_ROWS,
    PerfResult,
    Placement,
    RankLine,
    bus_factor,
    collective_name,
    placement,
)

MAX_LINE = 2000  # the benchmark prints nothing longer; the rest of a line is not read

# Colours, and the tags of `mpirun --tag-output`, which can also land inside a row.
_MARKUP = re.compile(r"\x1b\[[\d;]{0,20}m|\[[^\[\]\s]{1,200}\]<std(?:out|err)>:")
# The time stamp of a container log, then the rank label of srun or MPICH.
_LABEL = re.compile(r"\s*(?:\d{4}-\d\d-\d\dT[\d:.+Z-]+ )?(?: {0,5}\d+:(?= )|\[\d+\])?", re.ASCII)
_LOG_IDS = re.compile(r":\d+:\d+ \[-?\d+\]", re.ASCII)  # follows the host name in a log line
_LOG_STAMPS = re.compile(r"(?:\[[\d :.-]{1,40}\] ?){1,3}$")
_LAST_FIELD = re.compile(r"N/A|-?\d+(?:\.\d+)?(?:e[+-]\d\d)?", re.ASCII)
_VALUE = re.compile(r"N/A|-?(?:nan|inf|\d+(?:\.\d+)?(?:e[+-]?\d+)?)\*?", re.ASCII | re.IGNORECASE)
_ROW_START = re.compile(r"\d{1,20}\s+\d{1,20}\s+[A-Za-z]\w*(?:\s|$)", re.ASCII)
# An algorithm's name that fills its column touches the field before it.
_GLUED_ALGO = re.compile(r"( \d{1,9}| N/A)(?=[A-Z][\w*+-]{7})", re.ASCII)
_RANK = re.compile(
    r"#\s*Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?Pid\s+(\d{1,20})\s+on\s+(\S+)"
    r"\s+device\s+(\d{1,9})\s+\[([^\]]*)\]\s*(.*)",
    re.ASCII,
)
_VERSION = re.compile(r"#?\s*([rn]c+l-tests:? version .*)", re.IGNORECASE)
_FAILURES = (
    *("Test NCCL failure", "Test CUDA failure", "Test HIP failure", "Test failure", "Test timeout"),
    *("The number of requested GPUs", "Invalid number of GPUs", "invalid option", "invalid sizes"),
    *("Memory access fault by GPU", "HW Exception by GPU", "Segmentation fault", "core dumped"),
    *("exited on signal", "exited with non-zero status", "srun: error:", "not enough slots"),
    *("error while loading shared libraries", "symbol lookup error", "command not found"),
)
# Library warnings that explain a failure. Other warnings also appear in runs that succeed.
_CAUSE = re.compile(
    r"Duplicate GPU detected|Multiple Ranks are using the same|[Nn]o algorithm/protocol available"
    r"|Unrecognized element token|HSA_NO_SCRATCH_RECLAIM=1 must be set|WarpSpeed does not support"
    r"|hipIpcGetMemHandle|invalid device context|failed to extend|no socket interface found"
)
_SUBSTITUTIONS = ("invalid type", "invalid op ", "Reducing maxBytes")
_CHECKS = ("#wrong", "error")
_TIMES = ("time", "cputime")


@dataclass(frozen=True)
class _Header:
    columns: tuple[str, ...] = (
        *("size", "count", "type", "redop", "root"),
        *("time", "algbw", "busbw", "#wrong") * 2,
    )
    in_place_only: bool = False

    def columns_of(self, fields: list[str]) -> list[str]:
        """Old releases leave an absent `redop` blank, and a time stamp is two fields."""
        blank = len(fields) > 3 and not fields[3][0].isalpha()
        names = [name for name in self.columns if not (blank and name == "redop")]
        return [part for name in names for part in [name] * (1 + (name == "timestamp"))]


class _Reader:
    def __init__(self) -> None:
        self.result = PerfResult()
        self.header = _Header()
        self.fields: list[str] = []  # of the row in hand, which arrives in pieces
        self.hosts: set[str] = set()
        self.log_start = ""  # of the last log line that split nothing
        self.collective: str | None = None
        self.in_place_only = self.grouped = self.rank_list_cut = False
        self.starts = self.headers = self.footers = self.gpus_per_process = 0
        self.wrong = self.failure = self.cause = self.last_warning = self.lost_row = ""

    def read(self, lines: Iterable[str]) -> PerfResult:
        for whole in lines:
            line = whole[:MAX_LINE]
            before, is_log, message = line.partition(" NCCL INFO ")
            if not is_log:
                before, is_log, message = line.partition(" NCCL WARN ")
                if is_log and not self.failure:
                    self.last_warning = message.strip()
                    self.cause = self.cause or (self.last_warning if _CAUSE.search(message) else "")
            if not is_log:
                self._line(_bare(line))
            elif "  " in before:  # only a piece of a row is padded
                self._line(self._without_log(_bare(before)))
            else:
                self.log_start = before
        return self._finish()

    def _without_log(self, text: str) -> str:
        """A row's piece has no line end, so the log's host name is glued to its last field."""
        ids = _LOG_IDS.search(text)
        piece = text[: ids.start()] if ids else text
        plain = _LOG_IDS.split(_bare(self.log_start))[0].split()[-1:]
        host = max(
            (name for name in [*self.hosts, *plain] if piece.endswith(name)), key=len, default=""
        )
        if host:
            return _LOG_STAMPS.sub("", piece.removesuffix(host)).strip()
        rest, _, last = piece.rpartition(" ")
        field = _LAST_FIELD.match(last)
        return f"{rest} {field[0]}" if field else _LOG_STAMPS.sub("", rest).strip()

    def _line(self, line: str) -> None:
        if not line:
            return
        if line[0] == "#":
            self._comment(line)
            return
        for marker in _FAILURES:
            if marker in line:
                self._fail(line)
                return
        if "algo" in self.header.columns:
            line = _GLUED_ALGO.sub(r"\1 ", line)
        if _ROW_START.match(line):
            self._end_row()
            self.fields = line.split()
        elif self.fields and self._continues_row(fields := line.split()):
            self.fields += fields
        elif line == "..." and not self.headers:
            self.rank_list_cut = True
        else:
            self._remark(line)

    def _fail(self, line: str) -> None:
        # A failure can land in the middle of a row.
        padded, _, last = line.rpartition("  ")
        self.failure = self.failure or (last if _ROW_START.match(padded) else line)

    def _continues_row(self, fields: list[str]) -> bool:
        missing = self.header.columns_of(self.fields)[len(self.fields) :]
        if not min(3, len(missing)) <= len(fields) <= len(missing):
            return False
        words = ("algo", "proto", "timestamp")
        pairs = zip(missing, fields, strict=False)
        return all(name in words or _VALUE.fullmatch(value) for name, value in pairs)

    def _remark(self, line: str) -> None:
        if version := _VERSION.match(line):
            self.result.version = version[1]
        elif line.lstrip("# ").startswith(_SUBSTITUTIONS) and len(self.result.warnings) < 8:
            self.result.warnings += {line.lstrip("# ")} - set(self.result.warnings)

    def _comment(self, line: str) -> None:
        text = line.lstrip("# \t")
        words = text.lower().split()
        if rank := _RANK.match(line):
            self._rank(rank)
        elif words[:2] == ["size", "count"] and "busbw" in words:
            self._end_row()
            self.header = _Header(tuple(words), self.in_place_only)
            self.headers += 1
            self.result.cpu_time |= "cputime" in words
        elif words[:1] in (["out-of-place"], ["in-place"]):
            self.in_place_only = words[0] == "in-place"
        elif text.startswith(("Collective test starting:", "Collective test concluded:")):
            self._end_row()
            self.collective = collective_name(text.partition(":")[2])
        elif text.startswith("nThread"):
            self.starts += 1
            options = dict(re.findall(r"\b(nThread|nGpus|graph)s?:? +(\d{1,9})\b", text))
            self.gpus_per_process = int(options.get("nThread", 1)) * int(options.get("nGpus", 1))
            self.result.graph_launches = int(options.get("graph", 0))
        elif text.startswith("Out of bounds values"):
            self._end_row()
            self.footers += 1
            self.wrong = self.wrong or (text if "FAILED" in text else "")
        elif text.startswith("Avg bus bandwidth") and "FAILED" in text:
            self._fail(text)
        else:
            self._remark(line)

    def _rank(self, line: re.Match[str]) -> None:
        rank, group, pid, host, device, bus, name = line.groups()
        self.grouped |= group not in (None, "0")
        self.rank_list_cut = False
        if len(self.result.rank_lines) < MAX_ROWS:
            self.result.rank_lines.append(
                RankLine(int(rank), host, int(pid), int(device), bus, name)
            )
        if rank == "0" and len(self.hosts) < 64:  # rank 0 prints the table
            self.hosts.add(host)

    def _end_row(self) -> None:
        fields, self.fields = self.fields, []
        if not fields:
            return
        columns = self.header.columns_of(fields)
        try:
            halves: list[Placement | None] = [
                _placement(columns[start:], fields[start:])
                for start, name in enumerate(columns)
                if name in _TIMES
            ]
            out_of_place, in_place = (
                [None, *halves] if self.header.in_place_only else [*halves, None][:2]
            )
        except (ValueError, KeyError):
            self.lost_row = self.lost_row or f"the row for {fields[0]} bytes is incomplete"
            return
        named = {name: text for name, text in zip(columns, fields, strict=False) if text != "N/A"}
        channels = named.get("nchannels", "")
        self.result.add_row(
            int(fields[0]),
            fields[2],
            out_of_place,
            in_place,
            redop=named.get("redop"),
            collective=self.collective,
            algo=named.get("algo"),
            proto=named.get("proto"),
            channels=int(channels) if channels.isdecimal() else None,
        )

    def _finish(self) -> PerfResult:
        self._end_row()
        result = self.result
        seen = any((result.rows, result.version, self.log_start, self.last_warning, self.failure))
        result.runs = max(self.starts, self.headers, self.footers, int(seen or bool(self.lost_row)))
        names = {row.collective for row in result.rows} - {None} or {self.collective}
        if len(names) == 1:  # it may have been named only in the last line
            result.collective = names.pop()
            result.rows = [replace(row, collective=result.collective) for row in result.rows]
        result.ranks = self._ranks()
        if result.runs > 1:
            result.warnings.append(
                f"this is the output of {result.runs} runs; "
                "a launcher gives one per process when the binary was built without MPI"
            )
        unfinished = self.footers < max(result.runs, 1)
        failure = self.failure or (self.cause if unfinished else "")
        result.cause = (self.cause or self.last_warning) if self.failure else ""
        cut = "the output ends before the closing `Out of bounds values` line" if unfinished else ""
        return result.conclude(self.wrong, failure, cut or self.lost_row)

    def _ranks(self) -> int | None:
        """The highest rank plus one, unless the rest of the output shows that the list was cut."""
        result = self.result
        ranks = max((line.rank + 1 for line in result.rank_lines), default=0)
        if not ranks or self.rank_list_cut or ranks < self.gpus_per_process:
            return None
        row = max(result.rows, key=lambda row: row.algbw, default=None)
        if row and result.collective in COLLECTIVES[:3] and not self.grouped:
            expected = row.algbw * bus_factor(result.collective, ranks)
            if abs(row.busbw - expected) > 0.02 + 0.01 * expected:
                return None
        return ranks


def _bare(line: str) -> str:
    """A line without what launchers and terminals add to it."""
    text = _MARKUP.sub("", line) if "[" in line else line
    label = _LABEL.match(text)
    return text[label.end() if label else 0 :].strip()


def _placement(columns: list[str], fields: list[str]) -> Placement:
    """The half of a row that starts here, up to its check column."""
    named = dict(reversed(list(zip(columns, fields, strict=False))))
    name = next((name for name in columns if name in _CHECKS), "")
    check = named[name]
    if check.endswith("*"):  # over the tolerance
        check = "1" if name == "error" else check[:-1]
    elif name == "error" and _VALUE.fullmatch(check) and check != "N/A":
        check = "0"  # the largest difference, which the footer judges
    return placement(fields[0], named["algbw"], named["busbw"], check)


def read_table(lines: Iterable[str]) -> PerfResult:
    return _Reader().read(lines)
