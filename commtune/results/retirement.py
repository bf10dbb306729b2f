"""When a run that does not offer a catalog's bundle is still no evidence against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commtune.files import read_json
from commtune.results.bundle import Knobs, parse_as
from commtune.results.summary import Summary


@dataclass(frozen=True)
class Circumstances:
    complete: bool
    baselines: Sequence[Mapping[str, str]]  # each node's variables and flags, before any tuning

    def reprieve(self, entry: Mapping[str, Any]) -> str:
        """Why the run may not retire this entry of the catalog, if it may not."""
        if not self.complete:
            return "the newer run did not complete; finish it, then merge again"
        if any(_in_force(entry, baseline) for baseline in self.baselines):
            return "the newer run started with its settings, so it did not measure their worth"
        return ""


def read_circumstances(run: Path, knobs: Knobs) -> Circumstances:
    recipe = {name: value for name, _, value in (word.partition("=") for word in knobs.recipe)}
    path = run / "summary.json"
    if not path.exists():
        return Circumstances(True, [recipe])
    summary = parse_as(Summary, read_json(path), path)
    nodes = list(summary.provenance.values()) or [{}]
    return Circumstances(summary.status == "complete", [node | recipe for node in nodes])


def _in_force(entry: Mapping[str, Any], baseline: Mapping[str, str]) -> bool:
    """A rule file may be at any path, and a flag's value may be merged with the recipe's own."""

    members, files = entry.get("members"), entry.get("files")

    def has(member: Any) -> bool:
        name = str(member.get("name")) if isinstance(member, dict) else ""
        if name not in baseline:
            return False
        names_a_file = isinstance(files, dict) and Path(str(member.get("value"))).name in files
        return names_a_file or name.startswith("-") or baseline[name] == member.get("value")

    return isinstance(members, list) and bool(members) and all(map(has, members))
