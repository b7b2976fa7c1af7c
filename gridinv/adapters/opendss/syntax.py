"""OpenDSS's command language: a line into its parameters, and a value back into text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

Parameter = tuple[str, str]
"""A name, which is "" if the value is given by its position, and a value without its quotes."""

_CLOSERS = {'"': '"', "'": "'", "[": "]", "(": ")", "{": "}"}
_BARE = re.compile(r"[\w.+-]+")
# A quote may stay open to the end of the line. A bare word ends at a comment.
_TOKEN = "|".join(
    [*(rf"\{a}[^\{b}]*\{b}?" for a, b in _CLOSERS.items()), r"(?:[^ \t,=!/]|/(?!/))*"]
)
_PARAMETER = re.compile(
    rf"[ \t]*((?>{_TOKEN}))[ \t]*(?:=[ \t]*({_TOKEN}))?(?:[ \t]*,|=|(?<![\"')\]}}])[ \t]*=)?"
)
_VARIABLE = re.compile(r"(?<![^\s,=|\"'(\[{])@[^\s,=|.^\"')\]}]+")


def statements(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is outside a block comment, and its number."""
    in_comment = False
    for number, line in enumerate(text.split("\n"), start=1):
        if in_comment or line.lstrip().startswith("/*"):
            in_comment = "*/" not in line
        else:
            yield number, line.partition("\0")[0].strip().rstrip("\x1a")  # C's end, and DOS's


def parameters(line: str) -> list[Parameter]:
    """As OpenDSS reads them: up to a comment, or the first empty value."""
    found = []
    for match in _PARAMETER.finditer(line):
        name, value = ("", match[1]) if match[2] is None else match.groups()
        if not (value := _bare(value)):
            break
        found.append((_bare(name), value))
    return found


def _bare(token: str) -> str:
    closer = _CLOSERS.get(token[:1])
    return token[1:].removesuffix(closer) if closer else token


def quoted(value: str) -> str:
    """Text that OpenDSS reads as this one value, whatever is in it."""
    if _BARE.fullmatch(value):
        return value
    for opener, closer in _CLOSERS.items():
        if closer not in value and not {"\0", "\n", "\r"} & set(value):
            return f"{opener}{value}{closer}"
    raise ValueError(f"OpenDSS cannot take the characters of {value!r}. Use plainer ones.")


def spelled(given: Sequence[Parameter]) -> str:
    """The inverse of `parameters`."""
    return " ".join(f"{name}={quoted(value)}" if name else quoted(value) for name, value in given)


def in_full(given: Sequence[Parameter], names: tuple[str, ...]) -> Iterator[Parameter]:
    """Give each value its name from `names`. One that matches none is kept, in lower case.

    A value with no name follows the one before it in `names`.
    """
    place = -1
    for name, value in given:
        place = _place(name, names) if name else place + 1
        yield names[place] if place < len(names) else (name or value).lower(), value


def completed(word: str, names: tuple[str, ...]) -> str:
    """The first of `names` that a word abbreviates, unless it is one of them; or else ""."""
    return (*names, "")[_place(word, names)]


@lru_cache(maxsize=4096)
def _place(word: str, names: tuple[str, ...]) -> int:
    if (word := word.lower()) in names:
        return names.index(word)
    return next((k for k, name in enumerate(names) if name.startswith(word)), len(names))


class Variables(dict[str, str]):
    """The values of `var @name=value`, by name in lower case."""

    def first(self, value: str) -> str:
        """Replace the variable that a value begins with."""
        match = _VARIABLE.match(value)
        return self.get(match[0].lower(), match[0]) + value[match.end() :] if match else value

    def all(self, value: str) -> str:
        """Replace that one, and then those inside an array or a sum."""
        if "@" not in value:
            return value
        return _VARIABLE.sub(self._inside, self.first(value))

    def _inside(self, match: re.Match[str]) -> str:
        value = self.get(match[0].lower(), match[0])
        return quoted(value) if " " in value else value
