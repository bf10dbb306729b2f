"""Pasted shell text, as commands and words. Nothing in it is run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from commtune.errors import InputError
from commtune.units import MIB, format_size

MAX_EXPANDED = MIB

_SUBSTITUTION = r"\$\((?:[^()\n]|\([^()\n]{0,200}\)){0,400}\)|`[^`\n]{0,400}`|\$\{[^}\n]{0,400}\}"
_TOKEN = re.compile(
    rf"""(?P<blank>[^\S\n]+|\\[^\S\n]*(?:\n|\Z)|\\[^\S\n]+\#[^\n]*\n?|`\#[^`\n]{{0,400}}`)
    |(?P<comment>(?:\#|```)[^\n]*)
    |(?P<redirect>[\d&]?[<>]{{1,3}}&?)
    |(?P<end>[\n;&|])
    |(?P<word>(?:{_SUBSTITUTION}|'[^']*'|"(?:[^"\\]|\\.)*"|\\\n(?=\S)|\\\S
                 |\\\ (?![^\S\n]*(?:[\n\#]|\Z))|[^\s'"\\;&|<>])+)
    |(?P<broken>.)""",
    re.VERBOSE | re.DOTALL,
)
_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|([^'"\\]+)""", re.DOTALL)
_REFERENCE = re.compile(
    r"\\([$`\"\\\n])|\$(\w+)|\$\{(\w+)(?:(:?)[-=]([^}]{0,400}))?\}|\$[({@*]|`", re.ASCII
)
_CURLY_QUOTES = re.compile("[\u2018\u2019\u201c\u201d]")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class Statement:
    line: int
    words: tuple[str, ...]  # still quoted


def statements(text: str, origin: str) -> Iterator[Statement]:
    """The simple commands of `text`, without comments and redirections."""
    words: list[str] = []
    line = first = 1
    redirected = False
    for token in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text) + "\n"):
        if token.lastgroup == "broken":
            raise InputError(f"{origin}, line {line}: a quote or a backslash is never closed")
        if token.lastgroup == "word":
            if not redirected:
                first = first if words else line
                words.append(token[0])
            redirected = False
        elif token.lastgroup == "redirect":
            redirected = True
        elif token.lastgroup == "end":
            if words:
                yield Statement(first, tuple(words))
            words, redirected = [], False
        line += token[0].count("\n")
    if words:
        yield Statement(first, tuple(words))


class Expander:
    """Removes quotes and fills in variables. What it cannot know stays as written."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values
        self.unknown: set[str] = set()  # expanded words that still hold a reference
        self._missed = False
        self._budget = MAX_EXPANDED

    def words(self, word: str) -> list[str]:
        """As in a shell, a bare `$ARGS` may give several words or none."""
        if _CURLY_QUOTES.match(word.rpartition("=")[2]):
            raise InputError("a value is in typographic quotes; use straight ones")
        self._missed = False
        text = "".join(self._piece(piece) for piece in _PIECE.finditer(word))
        if self._missed:
            self.unknown.add(text)
        elif re.fullmatch(r"\$(\w+|\{.*\})", word):
            return text.split()
        return [text]

    def _piece(self, piece: re.Match[str]) -> str:
        single, double, escaped, bare = piece.groups()
        if single is not None or escaped is not None:
            return single or (escaped or "").strip("\n")
        return _REFERENCE.sub(self._reference, bare or double)

    def _reference(self, match: re.Match[str]) -> str:
        escaped, plain, braced, colon, default = match.groups()
        if escaped:
            return escaped.strip("\n")
        value = self.values.get(plain or braced or "")
        if default is not None and (value is None or (colon and not value)):
            value = default
            self._missed |= "$" in default
        if value is None or f"{plain or braced}={value}" in self.unknown:
            self._missed = True
            return match[0]
        self._budget -= len(value)
        if self._budget < 0:
            raise InputError(f"variables expand past the limit of {format_size(MAX_EXPANDED)}")
        return value
