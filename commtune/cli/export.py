"""`commtune export`."""

import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Form(str, Enum):
    shell = "shell"
    docker = "docker"
    kubernetes = "kubernetes"


def command(
    run: Annotated[Path, typer.Argument(help="A sweep's output directory.")],
    bundle: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Export this bundle. Default: the exact ones."),
    ] = None,
    form: Annotated[Form, typer.Option("--format", case_sensitive=False)] = Form.shell,
    recipe: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The serve command to merge into. Default: the run's."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="Docker: the serving image.")] = None,
    deployment: Annotated[str, typer.Option(help="Kubernetes: the Deployment's name.")] = "server",
    container: Annotated[str, typer.Option(help="Kubernetes: its container's name.")] = "server",
) -> None:
    """Print a run's settings for a shell, Docker or Kubernetes."""
    from commtune.results.export import prepare_export
    from commtune.results.export_forms import as_docker, as_kubernetes, as_shell

    export = prepare_export(run, bundle or (), recipe)
    if form is Form.shell:
        text = as_shell(export)
    elif form is Form.docker:
        text = as_docker(export, image)
    else:
        text = as_kubernetes(export, deployment, container)
    print(text, end="")
    for warning in export.warnings:
        print(f"warning: {warning}", file=sys.stderr)
