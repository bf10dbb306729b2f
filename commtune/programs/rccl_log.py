"""RCCL's and NCCL's log, which says what was read and what really ran."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from commtune.node.launch import SCRATCH
from commtune.programs.collectives import SHARED_OUT
from commtune.programs.tuner_file import ALGORITHMS, PROTOCOLS, Rule, file_name_of

# To files: on standard output the log splits rows and costs up to 4% of the bandwidth.
LOGGING = {
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,ENV,TUNING",
    "NCCL_DEBUG_FILE": f"{SCRATCH}/rccl.%h.%p.log",
}
LOG_FILES = "rccl.*.log"

Ran = tuple[str, str, int]  # algorithm, protocol, and channels or 0 where the log has none

_DECISION = re.compile(
    r"INFO (?:(\w+): )?(\d+) Bytes -> Algo (\w+) proto (\w+) "
    r"(?:channel\{Lo\.\.Hi\}=\{(\d+)\.\.(\d+)\}|time)"
)
_READ = re.compile(r"INFO (\w+) set by environment to ")
_DROPPED = re.compile(r" (\w+) set by environment is ignored")
_LOADED = re.compile(r"TUNER/(\w+): Loaded (\d+) tuning configurations from (.*)")
_RULE = re.compile(
    r"Loaded config: (\w+) \[(\d+)-(\d+)\] (\w+)/(\w+) channels=(-?\d+) nodes=(-?\d+) ranks=(-?\d+)"
    r"(.*)"
)
_BANNER = {
    "RCCL": re.compile(r"RCCL version ?:? (\S+)"),
    "NCCL": re.compile(r"NCCL version (\S+)"),
    "ROCm": re.compile(r"ROCm version : (\d+(?:\.\d+){1,2})"),
    "library": re.compile(r"Librccl path : (\S+)"),
}


@dataclass(frozen=True)
class Loaded:
    tuner: str  # CsvTuner is RCCL's own; ExamplePlugin is NCCL's
    count: int
    path: str


@dataclass
class RcclLog:
    """One process's log."""

    read: set[str] = field(default_factory=set)  # knobs that were read, and not then dropped
    loaded: Loaded | None = None
    rules: list[Rule] = field(default_factory=list)
    even: bool = True  # whether all the ranks of the process loaded the same rules
    decisions: dict[tuple[str, int, bool], Ran] = field(default_factory=dict)

    def ran(self, collective: str, ranks: int, whole: int) -> Ran | None:
        """At the size that the benchmark printed. None where DDA, MSCCL or the like took it."""
        name = file_name_of(collective)
        share = whole // ranks if collective in SHARED_OUT else whole
        spellings = ((name, share, True), (name, whole, False), ("", whole, False))
        return next((self.decisions[key] for key in spellings if key in self.decisions), None)


def read_log(text: str) -> RcclLog:
    log = RcclLog(read=set(_READ.findall(text)) - set(_DROPPED.findall(text)))
    if loads := _LOADED.findall(text):
        tuner, count, path = loads[0]
        log.loaded = Loaded(tuner, int(count), path.strip())
        logged = Counter(_RULE.findall(text))
        log.even = len(set(loads)) == 1 and not any(n % len(loads) for n in logged.values())
        log.rules = [
            Rule(name, int(low), int(high), algo, proto, *map(int, numbers))
            for name, low, high, algo, proto, *numbers, _ in logged
        ]
    for name, size, algo, proto, low, high in dict.fromkeys(_DECISION.findall(text)):
        channels = int(high) - int(low) + 1 if high else 0
        ran = (_named(algo, ALGORITHMS), _named(proto, PROTOCOLS), channels)
        log.decisions[name.lower(), int(size), bool(high)] = ran
    return log


def read_banner(text: str) -> dict[str, str]:
    """The library that was really loaded."""
    return {label: found[1] for label, line in _BANNER.items() if (found := line.search(text))}


def logs_in(files: Mapping[str, str]) -> list[str]:
    return [text for name, text in files.items() if re.fullmatch(r"rccl\..*\.log", name)]


def _named(word: str, names: tuple[str, ...]) -> str:
    return names[int(word)] if word.isdigit() and int(word) < len(names) else word.lower()
