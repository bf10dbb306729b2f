"""Merging a run into a playbook's catalog on disk: checked, locked and atomic."""

import difflib
import glob
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from commtune.errors import InputError, RunError
from commtune.files import read_text, write_atomic, writing
from commtune.results.bundle import Knobs, read_verdicts
from commtune.results.merge import NEW_CATALOG, Merge, merge
from commtune.results.retirement import Circumstances, read_circumstances
from commtune.units import MIB

MAX_BYTES = 8 * MIB
LOCK_WAIT_S = 60


@dataclass(frozen=True)
class Update:
    merge: Merge
    edits: dict[Path, tuple[str | None, str | None]]  # before and after, in the order to apply
    refusal: str  # why only a dry run may show this

    def diff(self) -> str:
        return "".join(_diff(path, *texts) for path, texts in self.edits.items())


def update_playbook(
    run: Path,
    catalog: Path,
    ids: Sequence[str] = (),
    dry_run: bool = False,
    files_at: Path | None = None,
) -> Update:
    """`files_at` is the catalog's folder as the serving hosts see it, if not as this one does."""
    knobs, catalog = read_verdicts(run), catalog.resolve()
    if catalog == (run / "knobs.json").resolve():
        raise InputError(f"{catalog}: this is the run's own result; name the playbook's catalog")
    if files_at and not files_at.is_absolute():
        raise InputError(f"--files-at {files_at}: give an absolute path")
    circumstances = read_circumstances(run, knobs)
    update = _plan(knobs, circumstances, catalog, ids, files_at)
    if update.refusal and not dry_run:
        raise InputError(f"{update.refusal}; --dry-run shows what it would do")
    if dry_run or not update.edits:
        return update
    lock = FileLock(catalog.with_name(f".{catalog.name}.lock"), timeout=LOCK_WAIT_S, mode=0o666)
    with writing(catalog):
        catalog.parent.mkdir(parents=True, exist_ok=True)
        try:
            with lock:
                # Another merge may have come first.
                update = _plan(knobs, circumstances, catalog, ids, files_at)
                _apply(update)
        except Timeout:
            raise RunError(f"{catalog}: another merge has held it for {LOCK_WAIT_S} s") from None
    return update


def _plan(
    knobs: Knobs, run: Circumstances, catalog: Path, ids: Sequence[str], files_at: Path | None
) -> Update:
    for bundle in knobs.choose(ids):
        if bundle.gate and bundle.failed:
            raise InputError(
                f"{bundle.id} failed its gate, so it cannot enter a playbook: {bundle.gate.reason}"
            )
    refusal = _unmeasured(knobs, ids)
    if not refusal:  # only measured verdicts may retire anything
        scopes = knobs.scopes if knobs.source == "measured" else []
        bundles = [bundle for bundle in knobs.bundles if bundle.source == "measured"]
        knobs = knobs.model_copy(update={"scopes": scopes, "bundles": bundles})
    before = _read(catalog)
    start = NEW_CATALOG if before is None else before
    result = merge(start, catalog, knobs, run, ids, files_at or catalog.parent)

    # Rule files first and stale ones last, so that the catalog never names a missing file.
    edits: dict[Path, tuple[str | None, str | None]] = {}
    for name, rules in result.files.items():
        if (old := _read(catalog.with_name(name))) != rules:
            edits[catalog.with_name(name)] = old, rules
    if result.text != start or before is None:
        edits[catalog] = before, result.text
    for path in catalog.parent.iterdir() if result.dropped_files else ():
        if path.name in result.dropped_files and _read(path) == result.dropped_files[path.name]:
            edits[path] = result.dropped_files[path.name], None
    return Update(result, edits, refusal)


def _unmeasured(knobs: Knobs, ids: Sequence[str]) -> str:
    for bundle in knobs.choose(ids):
        if bundle.source != "measured":
            return f"{bundle.id} is {bundle.source}, and only measured bundles enter a playbook"
    sources = {bundle.source for bundle in knobs.bundles} or {knobs.source or "measured"}
    if "measured" not in sources:
        return f"this run is {min(sources)}, and only measured results change a playbook"
    return ""


def _apply(update: Update) -> None:
    for path, (_, text) in update.edits.items():
        for draft in path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"):
            draft.unlink()  # left by a merge that was killed
        if text is None:
            path.unlink()
        else:
            write_atomic(path, text)


def _read(path: Path) -> str | None:
    return read_text(path, MAX_BYTES) if path.exists() else None


def _diff(path: Path, before: str | None, after: str | None) -> str:
    lines = difflib.unified_diff(
        (before or "").splitlines(),
        (after or "").splitlines(),
        "/dev/null" if before is None else f"a/{path.name}",
        "/dev/null" if after is None else f"b/{path.name}",
        lineterm="",
    )
    return "".join(f"{line}\n" for line in lines)
