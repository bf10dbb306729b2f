"""The variables and the serve command in pasted text, secrets included. recipe.py hides those."""

import os
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath

from commtune.engines.rules import variables
from commtune.engines.script import ASSIGNMENT, Expander, statements
from commtune.errors import InputError
from commtune.files import read_text
from commtune.units import KIB

MAX_BYTES = 256 * KIB
MAX_NESTING = 4  # of `bash -c`, `source` and `--env-file`
MAX_FILES = 16

_MODULES = re.compile(r"(vllm)\.entrypoints\.[\w.]*(?:server|main)|(sglang)\.launch_server")
_ATOM = re.compile(r"atom\.entrypoints\.[\w.]*server")
_SETTERS = ("export", "declare", "readonly", "local", "ENV", "set")
_COMMUNICATION = ("NCCL_", "RCCL_", "GPU_MAX_HW_QUEUES", "MORI_", "SGLANG_MORI_", "VLLM_MORI")
_PRINTERS = ("echo", "printf", "printenv", "grep", "[", "[[", "test")
_DOCKER_VARIABLE = re.compile(r"-e|-e=?[A-Z_]+=.*|--env(-file)?(=.*)?", re.DOTALL)
_FILLERS = ("$", "-", "then", "do", "else", "{", "(")
_DOCKER_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|replace|quiet)"
    r"|--.*=.*|-\w.+",
    re.DOTALL,
)


@dataclass(frozen=True)
class Source:
    text: str
    origin: str  # names it in errors
    folder: Path = Path()  # where the files that it names are

    @classmethod
    def file(cls, path: Path) -> "Source":
        return cls(read_text(path, MAX_BYTES), str(path), path.parent)


class Pasted:
    """Reads env files, `export` lines, `docker run` lines and a serve command, in any mix."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.env: dict[str, str] = {}
        self.unset: set[str] = set()
        self.engine: str | None = None
        self.argv: list[str] = []
        self.first_argument = 0  # where the server's own arguments start in `argv`
        self.image: str | None = None
        self.notes: list[str] = []
        self.expander = Expander(ChainMap(self.env, dict(environ)))
        self.folder = Path()  # of the text being read, and in the end of the serve command
        self._files = 0
        self._open_blocks = 0
        self._exports = False
        self._unexported: set[str] = set()
        self._on_host: set[str] = set()  # set before the docker command, and not passed to it
        self._understood = False
        self._server_started = False  # by an earlier statement of the text being read

    def read(self, source: Source) -> None:
        served, folder = bool(self.argv), self.folder
        self.folder = source.folder
        self._understood = self._server_started = False
        self._read(source.text, source.origin, 0)
        if not self._understood:
            nothing = f"{source.origin}: found no NAME=VALUE and no serve command"
            if any(statements(source.text, source.origin)):
                raise InputError(nothing)
            self.notes.append(nothing)
        if served:
            self.folder = folder

    def _read(self, text: str, origin: str, depth: int) -> None:
        served = bool(self.argv)
        for statement in statements(text, origin):
            self._server_started |= bool(self.argv) and not served
            try:
                self._open_blocks += statement.guarded
                self._statement(self.expander.statement(statement.words), depth)
                self._open_blocks -= statement.guarded
            except InputError as error:
                raise InputError(f"{origin}, line {statement.line}: {error}") from None

    def _statement(self, words: list[str], depth: int) -> None:
        if depth > MAX_NESTING:
            raise InputError(f"nested deeper than the limit of {MAX_NESTING} levels")
        start = next((i for i, word in enumerate(words) if word not in _FILLERS), len(words))
        if not (words := words[start:]):
            return
        first = words[0]
        if first in ("if", "case", "for", "while", "until", "fi", "esac", "done"):
            self._open_blocks += -1 if first in ("fi", "esac", "done") else 1
        elif first == "unset":
            for name in words[1:]:
                self._unset(name)
        elif first in ("source", ".") and words[1:]:
            if not words[1].endswith("activate"):
                self._include(words[1], depth, needed=False)
        elif first in _SETTERS:
            self._exports |= first == "export"
            if first == "ENV" and len(words) == 3 and "=" not in words[1]:
                words = [first, f"{words[1]}={words[2]}"]  # Docker's older form
            self._variables(words)
            self._unexported -= set(words)
        elif all(ASSIGNMENT.fullmatch(word) for word in words):
            names = (word.partition("=")[0] for word in words)
            new = {name for name in names if name not in self.env and depth == 0}
            self._variables(words)
            self._unexported |= new
        elif first.startswith("-") and any(map(_DOCKER_VARIABLE.fullmatch, words)):
            self._docker(words, depth)  # part of a docker command
        else:
            self._command(words, depth)

    def _variables(self, words: Sequence[str]) -> None:
        for word, following in pairwise([*words, ""]):
            if match := ASSIGNMENT.fullmatch(word):
                spaced = not match[2] and following and not ASSIGNMENT.fullmatch(following)
                if spaced and match[1] in variables():
                    raise InputError(f"write {match[1]}=VALUE, with no spaces around the =")
                self._set(match[1], match[2])
            elif word in variables() and following.startswith("="):
                raise InputError(f"write {word}=VALUE, with no spaces around the =")
            elif word in variables() and word not in self.env and words[0] in _SETTERS:
                raise InputError(f"write {word}=VALUE; this line gives it no value")

    def _command(self, words: list[str], depth: int) -> None:
        """Variables before a command count only when it starts the server."""
        for index, word in enumerate(words):
            name, rest = PurePosixPath(word).name, words[index + 1 : index + 3]
            if name in ("docker", "podman") and {"run", "create", "exec"} & set(rest):
                self._docker(words[index + (3 if rest[0] == "container" else 2) :], depth)
            elif name in ("bash", "sh") and rest[1:] and re.fullmatch(r"-\w*c", rest[0]):
                self._read(rest[1], "its shell command", depth + 1)
            elif name in ("vllm", "sglang") and rest[:1] == ["serve"]:
                self._serve(name, words[index:], 2)
            elif word == "-m" and index and rest and (engine := _module_engine(rest[0])):
                start = index - 1 - (words[index - 1] == "-u" and index > 1)
                served = words[index + 2 : index + 3] == ["serve"]
                self._serve(engine, words[start:], index + 2 + served - start)
            else:
                continue
            self._variables(words[:index])
            for flag, value in pairwise(words[:index]):
                if flag in ("-u", "--unset") and "env" in words[:index]:
                    self._unset(value)
            return
        self._other(words)

    def _other(self, words: Sequence[str]) -> None:
        """Other commands are passed over, unless they look like a setting gone wrong."""
        if words[0].startswith("-") and self.argv:
            flag = words[0].partition("=")[0][:80]
            raise InputError(f"{flag} is cut off from the command; end the line before with \\")
        if words[0] in _PRINTERS or {"bench", "lm_eval"} & set(words):
            return
        self._variables(words[:2] if words[0] in variables() else ())  # NAME = VALUE
        for name in (name for word in words for name in re.findall(r"\w+", word)):
            if name in variables():
                raise InputError(
                    f"write {name}=VALUE on a line of its own, or before the serve command"
                )

    def _docker(self, words: list[str], depth: int) -> None:
        if not self.argv and not depth:
            self._on_host = {name for name in variables() if name in self.env}
        image, *command = self._docker_options(words, depth) or [""]
        entry = [b for a, b in pairwise(words) if a == "--entrypoint"]
        entry += [word[13:] for word in words if word.startswith("--entrypoint=")]
        served = bool(self.argv)
        if command and not entry and "vllm-openai" in image and command[0] != "vllm":
            entry = ["vllm", "serve"]  # that image's entry point
        self._statement([*entry, *command], depth + 1)
        if self.argv and not served:
            self.image = image
            self._note(self._on_host, "reaches the container only with -e")

    def _docker_options(self, words: list[str], depth: int) -> list[str]:
        """Takes the variables, and gives what follows the options."""
        index = 0
        while index < len(words) and words[index].startswith("-"):
            word, index = words[index], index + 1
            if joined := re.fullmatch(r"(--env|--env-file)=(.*)|(-e)=?(.+)", word, re.DOTALL):
                flag, value = joined[1] or joined[3], joined[2] or joined[4] or ""
            elif _DOCKER_SWITCHES.fullmatch(word):
                continue
            else:
                flag, value, index = word, "".join(words[index : index + 1]), index + 1
            if flag == "--env-file":
                self._include(value, depth, needed=True)
            elif flag in ("-e", "--env"):
                if "=" in value:
                    self._variables([value])
                elif value in self.expander.values:
                    self._set(value, self.expander.values[value])
        return words[index:]

    def _include(self, name: str, depth: int, needed: bool) -> None:
        path = self.folder / os.path.expanduser(name)  # noqa: PTH111 (it never raises)
        self._files += 1
        if self._files > MAX_FILES:
            raise InputError(f"more than the limit of {MAX_FILES} other files are read")
        if needed or name.endswith(".env"):
            self._read(read_text(path, MAX_BYTES), str(path), depth + 1)
        else:
            self.notes.append(f"the recipe sources {path.name}, which is not read")

    def _serve(self, engine: str, argv: list[str], first_argument: int) -> None:
        if self.argv:
            raise InputError("this is a second serve command; keep one")
        self._check_unconditional("the serve command")
        self.engine, self.argv, self.first_argument = engine, argv, first_argument
        self._understood = True
        if self._exports:
            self._note(self._unexported, "reaches the server only with export")

    def _note(self, names: set[str], condition: str) -> None:
        for name in sorted(names & variables().keys()):
            self.notes.append(f"{name} is taken as set, but in a script it {condition}")

    def _set(self, name: str, value: str) -> None:
        if name in variables():
            self._check_unconditional(name)
        self._check_in_time(name, value)
        self._understood = True
        self.env[name] = value
        for names in (self.unset, self._unexported, self._on_host):
            names.discard(name)

    def _unset(self, name: str) -> None:
        if name in variables():
            self._check_unconditional(name)
        self._check_in_time(name, None)
        self.env.pop(name, None)
        self.unset.add(name)
        self._understood = True

    def _check_in_time(self, name: str, value: str | None) -> None:
        matters = name in variables() or name.startswith(_COMMUNICATION)
        if self._server_started and matters and value != self.env.get(name):
            raise InputError(
                f"{name} changes after the serve command, which would not see it; "
                "move this line above that one, or remove it"
            )

    def _check_unconditional(self, what: str) -> None:
        if self._open_blocks > 0:
            raise InputError(
                f"{what} is inside a condition or a loop; keep only the lines that run"
            )


def _module_engine(module: str) -> str | None:
    if match := _MODULES.fullmatch(module):
        return match[1] or match[2]
    return "aiter" if _ATOM.fullmatch(module) else None
