"""The `commtune` command. Errors become a message and an exit status here, and only here."""

import importlib
import signal
import sys

import typer

from commtune.errors import CommtuneError

# Each is a module of this package with a function `command`.
COMMANDS = (
    "sweep",
    "node",
    "parse",
    "explain",
    "report",
    "export",
    "playbook",
    "gate",
    "verify",
    "sbatch",
)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Find and prove the communication settings that make an AMD xGMI node serve faster.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,  # they would print local variables, secrets included
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for name in COMMANDS:
        app.command(name)(importlib.import_module(f"commtune.cli.{name}").command)
    return app


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is not signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        build_app()(prog_name="commtune")
    except CommtuneError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)
