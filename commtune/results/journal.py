"""The append-only journal of samples, which is a run's only state."""

import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from commtune.errors import InputError
from commtune.files import writing

JOURNAL = "journal.jsonl"

# `disturbed` is a launch that says nothing about its request: it is made again.
Status = Literal["ok", "wrong", "failed", "disturbed"]


@dataclass(frozen=True)
class Reading:
    """What a program's output says. Everything in it is plain JSON data."""

    status: Status = "ok"
    reason: str = ""
    samples: list[dict[str, Any]] = field(default_factory=list)  # flat rows, as of a table
    software: dict[str, str] = field(default_factory=dict)  # versions, which may never change
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True)
class Record(Reading):
    """One command of one launch."""

    launch: int = 0
    node: str = ""
    fingerprint: str = ""
    key: str = ""
    asked: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    date: str = ""
    voids: list[int] = field(default_factory=list)  # launches that failed through the node's fault


def read_journal(run: Path) -> list[Record]:
    """Every whole line. A last line without its end was torn by a crash, and is left out."""
    path = run / JOURNAL
    records = []
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n") and line.strip():
                        records.append(Record(**json.loads(line)))
                except (ValueError, TypeError):
                    raise InputError(
                        f"{path}, line {number}: not a record; delete that line to go on without it"
                    ) from None
    return records


def append(run: Path, records: list[Record]) -> None:
    """Durable on return. A torn last line is cut off first, or it would spoil the next one."""
    path = run / JOURNAL
    lines = "".join(json.dumps(dataclasses.asdict(record)) + "\n" for record in records)
    with writing(path), path.open("ab+") as file:
        end = file.seek(0, os.SEEK_END)
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(lines.encode())
        file.flush()
        os.fsync(file.fileno())
