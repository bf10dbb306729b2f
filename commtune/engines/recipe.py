"""A user's recipe: the serve command and its variables, safe to store and to print."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from commtune.config.yamlfile import read_yaml
from commtune.engines.flags import Flags, Options, merge_flags, options, split
from commtune.engines.pasted import Pasted, Source
from commtune.engines.rules import variables
from commtune.engines.script import ASSIGNMENT
from commtune.errors import InputError
from commtune.secrets import HIDDEN, hide_secrets, is_secret

MAX_SECRETS = 256

# The variables that may be stored. Any other could be a secret under a name of its own.
_SHOWN = re.compile(
    r"(VLLM|SGLANG|SGL|AITER|ATOM|ROCM|ROCR|HIP|HSA|GPU|NCCL|RCCL|MORI|CUDA|AMDGCN|MIOPEN|TRITON)_"
    r"|(PY)?TORCH|LD_PRELOAD$|LD_LIBRARY_PATH$|.*(QUICK_?REDUCE|_SIZE_(KB|BYTES_MB)|_TO_FP16)",
    re.IGNORECASE,
)
_KEY_NAME = re.compile(r"[_-](keys?|token|password|secret)$", re.IGNORECASE)
_JSON_PAIR = re.compile(r'"([\w-]{1,100})"\s{0,20}:\s{0,20}"([^"]{1,4096})"')
_URL_PASSWORD = re.compile(r"://([^/\s@]{8,4096})@")


class _Private:
    """The recipe as written. It has no text form and no JSON form."""

    def __init__(self, pasted: Pasted | None = None) -> None:
        self.argv: list[str] = []
        self.inherited: list[str] = []
        self.env = pasted.env if pasted else {}
        self.unknown = pasted.expander.unknown if pasted else set()
        self.secrets: list[str] = []


@dataclass(frozen=True)
class Recipe:
    engine: str | None = None  # None when there are only variables
    argv: tuple[str, ...] = ()  # the serve command, without any docker or launcher before it
    args: tuple[str, ...] = ()  # its arguments, after those of its --config file
    env: Mapping[str, str] = field(default_factory=dict)  # variables of the engines, ROCm and torch
    unset: tuple[str, ...] = ()
    image: str | None = None  # if it is a docker command
    notes: tuple[str, ...] = ()
    _private: _Private = field(default_factory=_Private, repr=False, compare=False)

    @property
    def options(self) -> Options:
        return options(self.args)

    @property
    def model(self) -> str | None:
        command = Options(self.argv).values("")
        named = command[command.index("serve") + 1 :] if "serve" in command else ()
        return next(iter(named), None) or self.options.text("--model")

    @property
    def tp(self) -> int | None:
        """The engines default to 1. None when there is no command."""
        given = self.options.count("--tensor-parallel-size")
        return 1 if given is None and self.argv else given

    @property
    def overlap(self) -> tuple[str, ...]:
        """The settings that run communication on a stream beside compute."""
        flags = ("--enable-dbo", "--enable-two-batch-overlap", "--enable-tbo")
        streams = [
            name
            for name, value in self.env.items()
            if re.search("(MULTI|DUAL)_STREAM$", name)
            and "DISABLE" not in name
            and value.lower() in ("1", "true")
        ]
        return (*(flag for flag in flags if flag in self.options), *streams)

    @property
    def stored(self) -> list[str]:
        """The command with its variables, as knobs.json keeps it. Empty without a command."""
        unset = [word for name in self.unset for word in ("-u", name)]
        return ["env", *unset, *map("=".join, self.env.items()), *self.argv] if self.argv else []

    @property
    def withheld(self) -> list[str]:
        """The names of the variables that the recipe sets and `env` leaves out."""
        return sorted(self._private.env.keys() - self.env.keys())

    @property
    def unresolved(self) -> list[str]:
        """The words of the command that only a shell could fill in, such as `$MODEL`."""
        return [word for word in self.argv if word in self._private.unknown]

    def merged(self, flags: Flags) -> list[str]:
        """`argv` with a bundle's flags."""
        return self._hide_words(self._merged(flags))

    def to_run(self, flags: Flags | None = None) -> tuple[list[str], dict[str, str]]:
        """The command and all its variables, with their secrets. Never store or print these."""
        argv = self._merged(flags or {})
        if missing := [word for word in argv if word in self._private.unknown]:
            raise InputError(
                f"the recipe does not say what {self.hide(missing[0])} is; set it there"
            )
        return argv, dict(self._private.env)

    def hide(self, text: str) -> str:
        """`text`, such as the server's log, without the recipe's secrets."""
        for secret in self._private.secrets:
            text = text.replace(secret, HIDDEN)
        return text

    def _hide_words(self, words: Sequence[str]) -> list[str]:
        """A key too short to search for is still hidden after its flag."""
        shown: list[str] = []
        for option in split(words):
            if _is_key(option.name):
                shown += [option.words[0].partition("=")[0], *(HIDDEN for _ in option.values)]
            else:
                shown += map(self.hide, option.words)
        return shown

    def _merged(self, flags: Flags) -> list[str]:
        return merge_flags(self._private.argv or self.argv, flags, self._private.inherited)


def read_recipe(path: Path, environ: Mapping[str, str] = os.environ) -> Recipe:
    """`environ` supplies the values of `$NAME` that the file does not set."""
    recipe = join_recipes([Source.file(path)], environ)
    if recipe.notes and not (recipe.argv or recipe.unset or recipe._private.env):
        raise InputError(recipe.notes[-1])  # the defaults would pass for the user's baseline
    return recipe


def recipe_from_argv(argv: Sequence[str], environ: Mapping[str, str] = os.environ) -> Recipe:
    """From a command that a shell has already split."""
    return parse_recipe(shlex.join(argv), "the command", environ=environ)


def parse_recipe(
    text: str,
    origin: str = "the recipe",
    folder: Path = Path(),
    environ: Mapping[str, str] = os.environ,
) -> Recipe:
    return join_recipes([Source(text, origin, folder)], environ)


def variable_source(text: str) -> Source:
    """One `NAME=VALUE` as a shell has already unquoted it, or a pasted line."""
    several = re.search(r"\s(-e\s|--env|export\s|[A-Z_]{3,}=|(vllm|sglang) serve|-m\s)", text)
    return Source(
        shlex.quote(text) if ASSIGNMENT.fullmatch(text) and not several else text, "--env"
    )


def join_recipes(
    sources: Sequence[Source], environ: Mapping[str, str] = os.environ, flags: Sequence[str] = ()
) -> Recipe:
    """As if one followed the other in a single file, with more `flags` for the server."""
    pasted = Pasted(environ)
    for source in sources:
        try:
            pasted.read(source)
        except InputError as error:
            raise InputError(hide_secrets(str(error), pasted.env)) from None
    _drop_unknown(pasted)
    private = _Private(pasted)
    own = [*pasted.argv[pasted.first_argument :], *flags]
    private.argv = [*pasted.argv, *flags] if pasted.argv else []
    if config := Options(own).text("--config"):
        path = (pasted.folder / config).absolute()  # the command is run from other folders
        private.inherited = _config_flags(path)
        private.argv = merge_flags(private.argv, {"--config": str(path)}) if pasted.argv else []
    private.secrets = _secrets([*private.inherited, *own], [*environ.items(), *pasted.env.items()])
    bare = Recipe(_private=private)
    args = [word for option in split(own) if option.name for word in option.words]
    return Recipe(
        engine=pasted.engine,
        argv=tuple(bare._hide_words(private.argv)),
        args=tuple(bare._hide_words([*private.inherited, *args])),
        env={
            name: bare.hide(value)
            for name, value in pasted.env.items()
            if name in variables()
            or (_SHOWN.match(name) and not _is_key(name) and bare.hide(value) == value)
        },
        unset=tuple(sorted(filter(_SHOWN.match, pasted.unset))),
        image=pasted.image and bare.hide(pasted.image),
        notes=tuple(map(bare.hide, pasted.notes)),
        _private=private,
    )


def _drop_unknown(pasted: Pasted) -> None:
    """Leaves out the variables whose values only a shell could tell."""
    for name, value in list(pasted.env.items()):
        if f"{name}={value}" in pasted.expander.unknown:
            if name in variables():
                raise InputError(f"{name} depends on a variable that the recipe does not set")
            del pasted.env[name]
            if _SHOWN.match(name):
                pasted.notes.append(f"{name} is left out: it depends on a variable that is not set")


def _is_key(name: str) -> bool:
    return bool(_KEY_NAME.search(name))


def _secrets(words: Sequence[str], env: Sequence[tuple[str, str]]) -> list[str]:
    """Longest first, as one may contain another."""
    pairs = list(env)
    for option in split(words):
        pairs += [(option.keys[-1] if option.keys else option.name, v) for v in option.values]
    found = set()
    for text in (*words, *(value for _, value in env)):
        pairs += _JSON_PAIR.findall(text)
        found |= set(_URL_PASSWORD.findall(text))
    found |= {value for name, value in pairs if is_secret(name, value)}
    if len(found) > MAX_SECRETS:
        raise InputError(f"the recipe holds more than the limit of {MAX_SECRETS} secrets")
    return sorted(found, key=len, reverse=True)


def _config_flags(path: Path) -> list[str]:
    """The flags in a server's --config file."""
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected a mapping of server flags")
    words = []
    for key, value in document.items():
        value = _typed(value)
        if isinstance(value, dict):
            words += [f"--{key}", json.dumps(value)]
        elif value is True:
            words.append(f"--{key}")
        elif value is not False and value is not None:
            words += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    return words


def _typed(value: object) -> object:
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"0|-?[1-9]\d{0,17}", value, re.ASCII):
        return int(value)
    return {"true": True, "false": False}.get(str(value).lower(), value)
