"""What a run changes in a playbook's catalog. Nothing here touches the disk."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from commtune.errors import InputError
from commtune.files import parse_json
from commtune.results.bundle import Bundle, Gate, KnobEntry, Knobs, as_json, check_format
from commtune.results.jsontext import JsonText
from commtune.results.retirement import Circumstances

# A catalog entry is commtune's if this key holds its id. So a copy under another id is its maker's,
# and deleting the key hands the entry to its editors.
MARK = "commtune"
NEW_CATALOG = '{\n  "format": 1,\n  "knobs": [],\n  "bundles": []\n}\n'

Action = Literal["added", "replaced", "unchanged", "retired", "kept", "left out"]


@dataclass(frozen=True)
class Change:
    id: str
    action: Action
    why: str = ""
    bundle: Bundle | None = None  # as the catalog now has it


@dataclass
class Merge:
    text: str
    changes: list[Change] = field(default_factory=list)
    marked: list[str] = field(default_factory=list)  # existing knobs that became `numerics`
    files: dict[str, str] = field(default_factory=dict)  # what the merged bundles need
    dropped_files: dict[str, str] = field(default_factory=dict)  # what nothing names any more


def merge(
    text: str, origin: Path, knobs: Knobs, run: Circumstances, ids: Sequence[str], folder: Path
) -> Merge:
    """`text` with the run merged in. `folder` is where servers will find the rule files.

    Sources are taken on trust, so that a dry run can show a simulated merge.
    """
    _check(parse_json(text, origin), origin)
    catalog = _Catalog(text, knobs, folder)
    chosen = knobs.choose(ids)
    scopes = {bundle.scope for bundle in (chosen if ids else knobs.bundles)}
    scopes.update(() if ids else knobs.scopes)
    ours = {_id(entry): entry for entry in catalog.entries("bundles") if _is_ours(entry)}
    newer = {_scope(entry) for entry in ours.values() if _date(entry) > knobs.date > ""}

    changes: dict[str, Change] = {}
    for bundle in knobs.bundles:
        old = ours.get(bundle.id)
        if bundle.scope not in scopes:
            changes[bundle.id] = Change(bundle.id, "left out", "not named")
        elif bundle.scope in newer or (old and _scope(old) in newer):
            changes[bundle.id] = Change(bundle.id, "left out", "the catalog has a newer result")
        elif why := _objection(bundle, bundle in chosen, old):
            changes[bundle.id] = Change(bundle.id, "left out", why)
        else:
            changes[bundle.id] = catalog.put(bundle, origin)

    for id, entry in ours.items():
        offered = changes.get(id)
        if _scope(entry) not in scopes - newer or (offered and offered.bundle):
            continue
        failed = any(bundle.failed and _same(entry, bundle) for bundle in knobs.bundles)
        if not failed and (why := run.reprieve(entry)):
            changes[id] = Change(id, "kept", why)
        else:
            changes[id] = Change(id, "retired", offered.why if offered else _outdated(entry, knobs))
            catalog.retire(id)

    result = catalog.result
    result.text, result.changes = catalog.json.text, list(changes.values())
    result.dropped_files = {
        name: rules
        for entry in ours.values()
        if isinstance(entry.get("files"), dict)
        for name, rules in entry["files"].items()
        if name not in result.text
    }
    return result


def _objection(bundle: Bundle, chosen: bool, old: dict[str, Any] | None) -> str:
    if bundle.gate and bundle.failed:
        return f"it failed its gate: {bundle.gate.reason}"
    if chosen:
        return ""
    if bundle.source == "measured" and old and (not bundle.numerics or _same(old, bundle)):
        return ""  # it was let in before, and only its evidence may be new
    if bundle.numerics:
        return f"it changes numerics, so it enters only with --bundle {bundle.id}"
    return "not named"


def _outdated(entry: dict[str, Any], knobs: Knobs) -> str:
    if any(bundle.scope == _scope(entry) for bundle in knobs.bundles):
        return "the newer run of its scope does not offer it"
    return "the newer run of its scope keeps the defaults"


class _Catalog:
    def __init__(self, text: str, knobs: Knobs, folder: Path) -> None:
        self.json = JsonText(text)
        self.result = Merge(text)
        self._knobs, self._folder = knobs, folder

    def entries(self, section: str) -> list[Any]:
        return json.loads(self.json.text).get(section) or []

    def put(self, bundle: Bundle, origin: Path) -> Change:
        found = [(i, e) for i, e in enumerate(self.entries("bundles")) if _id(e) == bundle.id]
        if not all(_is_ours(entry) for _, entry in found):
            raise InputError(
                f"{origin}: has a bundle {bundle.id} that commtune did not write; "
                "rename or remove that entry, then merge again"
            )
        before = self.json.text
        placed = self._placed(bundle, found[0][1] if found else {})
        mark = {"id": bundle.id, "date": self._knobs.date, "digest": bundle.digest}
        entry = as_json(placed) | {MARK: mark}
        self._list_knobs(bundle)
        if not found:
            self._append("bundles", entry)
            return Change(bundle.id, "added", bundle=placed)
        index, old = found[0]
        for key, value in entry.items():
            if key not in old or old[key] != value:
                self.json.set(("bundles", index, key), value)
        for key in old.keys() & Bundle.model_fields.keys() - entry.keys():
            self.json.remove(("bundles", index, key))
        action: Action = "unchanged" if self.json.text == before else "replaced"
        return Change(bundle.id, action, bundle=placed)

    def retire(self, id: str) -> None:
        for index, entry in reversed(list(enumerate(self.entries("bundles")))):
            if _is_ours(entry) and _id(entry) == id:
                self.json.remove(("bundles", index))

    def _placed(self, bundle: Bundle, old: dict[str, Any]) -> Bundle:
        # A name that follows the text lets the catalog switch rules in its one atomic write.
        names = {
            name: f"{bundle.id}.{hashlib.sha256(rules.encode()).hexdigest()[:8]}.{name}"
            for name, rules in bundle.files.items()
        }
        placed = bundle.with_paths({name: self._folder / new for name, new in names.items()})
        placed.files = {names[name]: rules for name, rules in bundle.files.items()}
        placed.numerics = bundle.numerics or bool(old.get("numerics"))
        if not bundle.proven and _same(old, bundle) and isinstance(old.get("gate"), dict):
            earlier = Gate.parse(old["gate"], f"the catalog's gate of {bundle.id}")
            if not bundle.gate or earlier.verdict != "inconclusive":
                placed.gate = earlier
        if not placed.proven:  # `when` is the only text that the playbook's reader shows
            placed.when = f"{bundle.when} ({placed.standing})".strip()
        self.result.files |= placed.files
        return placed

    def _list_knobs(self, bundle: Bundle) -> None:
        known = {knob.name: knob for knob in self._knobs.knobs}
        for member in bundle.members:
            knob = known.get(member.name) or KnobEntry(
                name=member.name, kind="flag" if member.is_flag else "env", numerics=bundle.numerics
            )
            listed = {
                index: entry
                for index, entry in enumerate(self.entries("knobs"))
                if isinstance(entry, dict) and entry.get("name") == knob.name
            }
            if not listed:
                self._append("knobs", as_json(knob))
            for index, entry in listed.items():
                if knob.numerics and not entry.get("numerics"):
                    self.json.set(("knobs", index, "numerics"), True)
                    self.result.marked.append(knob.name)

    def _append(self, section: str, entry: dict[str, Any]) -> None:
        if json.loads(self.json.text).get(section) is None:
            self.json.set((section,), [entry])
        else:
            self.json.append((section,), entry)


def _check(document: Any, origin: Path) -> None:
    if not isinstance(document, dict):
        raise InputError(f"{origin}: a catalog is a JSON object with the lists knobs and bundles")
    check_format(document, origin)
    for section in ("knobs", "bundles"):
        if not isinstance(document.get(section), (list, type(None))):
            raise InputError(f"{origin}: {section} must be a list")


def _is_ours(entry: Any) -> bool:
    mark = entry.get(MARK) if isinstance(entry, dict) else None
    return isinstance(mark, dict) and mark.get("id") == _id(entry)


def _id(entry: Any) -> str:
    return str(entry.get("id", "")).lower() if isinstance(entry, dict) else ""


def _scope(entry: dict[str, Any]) -> str:
    return str(entry.get("scope"))


def _date(entry: dict[str, Any]) -> str:
    return str(entry[MARK].get("date") or "")


def _same(entry: dict[str, Any], bundle: Bundle) -> bool:
    return _is_ours(entry) and entry[MARK].get("digest") == bundle.digest
