from pathlib import Path
from typing import Annotated

import typer


def command(
    file: Annotated[Path, typer.Argument(help="Text, JSON or CSV output of the benchmark.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Read the output of rccl-tests or nccl-tests. Exits 1 unless the run is whole and right."""
    from dataclasses import asdict

    from commtune.cli.output import print_json, print_table
    from commtune.programs.perf_output import parse_file
    from commtune.units import format_size

    result = parse_file(file)
    if as_json:
        print_json(asdict(result))
    else:
        if result.rows:
            columns = {
                "collective": [
                    row.collective or "" for row in result.rows if not result.collective
                ],
                "size": [format_size(row.bytes) for row in result.rows],
                "type": [row.dtype for row in result.rows],
                "time, us": [f"{row.time_us:.2f}" for row in result.rows],
                "busbw, GB/s": [f"{row.busbw:.2f}" for row in result.rows],
                "wrong": ["unchecked" if r.wrong is None else str(r.wrong) for r in result.rows],
                "algorithm": [
                    f"{row.algo}/{row.proto}/{row.channels}" if row.algo else ""
                    for row in result.rows
                ],
            }
            shown = {name: cells for name, cells in columns.items() if any(cells)}
            ranks = f"{result.ranks} ranks" if result.ranks else "rank count not stated"
            title = f"{result.collective or 'Results'}, {ranks}"
            print_table(title, list(shown), zip(*shown.values(), strict=True))
        for warning in result.warnings:
            print(f"warning: {warning}")
        print(f"{result.status}: {result.reason or f'{len(result.rows)} rows'}")
        if result.cause:
            print(f"cause: {result.cause}")
    if result.status != "ok":
        raise typer.Exit(1)
