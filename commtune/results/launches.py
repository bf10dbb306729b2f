"""`launches/N/`: what was started, and everything that it printed."""

import gzip
import json
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from commtune.files import writing
from commtune.node.launch import Command, Env, Output, env_words
from commtune.secrets import hide_in, hide_secrets
from commtune.units import KIB

COMPRESS_ABOVE = 256 * KIB


def command_line(command: Command) -> str:
    """As it could be typed, with the variables that commtune sets or removes and no others."""
    words = [*env_words(command.env), *command.argv]
    return hide_secrets(shlex.join(hide_in(words)), command.env)


def save_launch(
    run: Path, number: int, parts: Sequence[tuple[str, Command, Output]], env: Env
) -> None:
    """`parts` are the node, command and output of each process tree. `env` may hold secrets."""
    folder = run / "launches" / str(number)
    with writing(folder):
        shutil.rmtree(folder, ignore_errors=True)  # left by a launch that was never journalled
        for index, (node, command, output) in enumerate(parts):
            summary = {
                "node": node,
                "command": command_line(command),
                "gpus": command.gpus,
                "exit_code": output.exit_code,
                "ended_early": output.ended_early,
                "seconds": round(output.seconds, 3),
            }
            given = {name: text for name, text in command.files.items() if name[-3:] != ".py"}
            given["command.json"] = json.dumps(summary, indent=2)
            files = {
                name: hide_secrets(text, {**env, **command.env}) for name, text in given.items()
            }
            for name, text in {**files, **output.files, "output.txt": output.text}.items():
                _save(folder / str(index) if len(parts) > 1 else folder, name, text)


def _save(folder: Path, name: str, text: str) -> None:
    data = text.encode(errors="replace")
    if len(data) > COMPRESS_ABOVE:
        name, data = f"{name}.gz", gzip.compress(data, 1)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)
