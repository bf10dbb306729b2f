"""`commtune playbook`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    run: Annotated[Path, typer.Argument(help="A sweep's output directory.")],
    knobs_json: Annotated[Path, typer.Argument(help="The playbook's catalog; made if absent.")],
    bundle: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="Merge this bundle, even if lossy. Default: the exact ones."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show it; write nothing.")] = False,
    files_at: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The catalog's folder as the serving hosts see it."),
    ] = None,
    summary: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the Markdown summary here.")
    ] = None,
) -> None:
    """Merge a run's bundles into a serving playbook's knobs.json."""
    from commtune.errors import InputError
    from commtune.files import write_atomic
    from commtune.results.playbook import update_playbook
    from commtune.results.pull_request import describe

    if summary and summary.resolve() in (knobs_json.resolve(), (run / "knobs.json").resolve()):
        raise InputError(f"--summary {summary} would overwrite a knobs.json; name another file")
    update = update_playbook(run, knobs_json, bundle or (), dry_run, files_at)
    markdown = describe(update.merge, update.refusal)
    print(update.diff(), markdown, sep="\n" if update.edits else "", end="")
    if summary:
        write_atomic(summary, markdown)
    outcome = "would change (dry run)" if dry_run else "updated"
    print(f"{knobs_json}: {outcome if update.edits else 'no change'}", file=sys.stderr)
