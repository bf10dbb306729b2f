"""Pasted shell text, as commands and words. Nothing in it is run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from commtune.errors import InputError
from commtune.units import MIB, format_size

MAX_EXPANDED = MIB

_SUBSTITUTION = r"\$\((?:[^()\n]|\([^()\n]{0,200}\)){0,400}\)|`[^`\n]{0,400}`|\$\{[^}\n]{0,400}\}"
# A whole line of an env file, such as NCCL_ALGO=allreduce:tree;broadcast:ring, is one word.
_LIST = r"""(?<![^\n])\w{1,100}=[^\s'"\\$;]*(?:;[^\s'"\\$;=]+)+(?=[^\S\n]*\n)"""
_TOKEN = re.compile(
    rf"""(?P<blank>[^\S\n]+|\\[^\S\n]*(?:\n|\Z)|\\[^\S\n]+\#[^\n]*\n?|`\#[^`\n]{{0,400}}`)
    |(?P<comment>(?:\#|```)[^\n]*)
    |(?P<redirect>[\d&]?[<>]{{1,3}}&?)
    |(?P<end>&&|\|\||[\n;&|])
    |(?P<array>\w{{1,100}}\+?=\()
    |(?P<word>{_LIST}|(?:{_SUBSTITUTION}|'[^']*'|"(?:[^"\\]|\\.)*"|\\\n(?=\S)|\\\S
                 |\\\ (?![^\S\n]*(?:[\n\#]|\Z))|[^\s'"\\;&|<>])+)
    |(?P<broken>.)""",
    re.VERBOSE | re.DOTALL,
)
_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)|([^'"\\]+)""", re.DOTALL)
_REFERENCE = re.compile(
    r"\\([$`\"\\\n])|\$(\w+)|\$\{(\w+)(?:(:?)[-=]([^}]{0,400}))?\}|\$[({@*]|`", re.ASCII
)
_CURLY_QUOTES = re.compile("([\\w.-]+=)?[\u2018\u2019\u201c\u201d]")
_LONG_DASH = re.compile("[\u2010-\u2015\u2212]+-?[A-Za-z]|-[\u2010-\u2015\u2212]")
_TESTS = ("[", "[[", "test")
_ARRAY = re.compile(r'"?\$\{(\w+)\[@\]\}"?')
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class Statement:
    line: int
    words: tuple[str, ...]  # still quoted
    guarded: bool  # it follows `||`, or a test and `&&`


def statements(text: str, origin: str) -> Iterator[Statement]:
    """The simple commands of `text`, without comments and redirections."""
    if "\0" in text:
        raise InputError(f"{origin}: not text; save it as UTF-8")
    words: list[str] = []
    line = first = 1
    redirected = guarded = in_array = False
    for token in _TOKEN.finditer(_without_prompts(re.sub(r"\r\n?", "\n", text)) + "\n"):
        if token.lastgroup == "broken":
            raise InputError(f"{origin}, line {line}: a quote or a backslash is never closed")
        if token.lastgroup in ("word", "array"):
            if not redirected:
                first = first if words else line
                words.append(token[0])
            in_array = token.lastgroup == "array" or (in_array and not token[0].endswith(")"))
            redirected = False
        elif token.lastgroup == "redirect":
            redirected = True
        elif token.lastgroup == "end" and not in_array:
            if words:
                yield Statement(first, tuple(words), guarded)
                guarded = token[0] == "||" or (token[0] == "&&" and words[0] in _TESTS)
            words, redirected = [], False
        line += token[0].count("\n")
    if in_array:
        raise InputError(f"{origin}, line {first}: a bracket is never closed")
    if words:
        yield Statement(first, tuple(words), guarded)


def _without_prompts(text: str) -> str:
    """A terminal starts a continued line with `> `, which would read as a redirection."""
    from_terminal = re.search(r"^(?!#)\S*[$#] ", text, re.MULTILINE)
    return re.sub(r"(?<=\\\n)> " + ("" if from_terminal else "(?=[ \t]*-)"), " ", text)


class Expander:
    """Removes quotes and fills in variables. What it cannot know stays as written."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values
        self.unknown: set[str] = set()  # expanded words that still hold a reference
        self._arrays: dict[str, list[str]] = {}
        self._missed = False
        self._budget = MAX_EXPANDED

    def statement(self, words: Sequence[str]) -> list[str]:
        """The expanded words. An array's assignment is kept for later, and gives none."""
        array = re.fullmatch(r"(\w+)(\+?)=\(", words[0])
        if array is None:
            return [new for word in words for new in self._words(word)]
        items = [*words[1:-1], *filter(None, [words[-1].removesuffix(")")])]
        kept = self._arrays.get(array[1], []) if array[2] else []
        kept += [new for word in items for new in self._words(word)]
        self._arrays[array[1]] = kept
        return []

    def _words(self, word: str) -> list[str]:
        """As in a shell, a bare `$ARGS` may give several words or none."""
        if (array := _ARRAY.fullmatch(word)) and array[1] in self._arrays:
            self._spend(sum(len(item) + 1 for item in self._arrays[array[1]]))
            return self._arrays[array[1]]
        if _CURLY_QUOTES.match(word):
            raise InputError("a value is in typographic quotes; use straight ones")
        if _LONG_DASH.match(word):
            raise InputError("a flag starts with a typographic dash; write plain ones, as in --tp")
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
        self._spend(len(value))
        return value

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise InputError(f"variables expand past the limit of {format_size(MAX_EXPANDED)}")
