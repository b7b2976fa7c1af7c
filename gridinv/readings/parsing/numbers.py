"""Reading numbers as people and spreadsheets write them."""

import re
from collections.abc import Sequence

import numpy as np

_SPACERS = " '’\u00a0\u2009\u202f"  # these group thousands whatever the decimal mark
_DECISIVE = 100  # cells more for one mark than for the other
_OTHER = {".": ",", ",": "."}
PLAIN = {m: rf"[-+]?([0-9]+[{m}]?[0-9]*|[{m}][0-9]+)([eE][-+]?[0-9]+)?" for m in _OTHER}
"""A number with no separators, for each decimal mark."""
_NUMBER = {
    mark: re.compile(
        rf"{PLAIN[mark]}|[-+]?[1-9][0-9]{{0,2}}([{other}{_SPACERS}][0-9]{{3}})+([{mark}][0-9]*)?"
    )
    for mark, other in _OTHER.items()
}


def parse(text: str, mark: str) -> float | None:
    """The number that `text` spells with the decimal mark `mark`, if it spells one."""
    text = text.strip().lstrip("'").replace("−", "-")
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):
        text = f"-{negative[1] or negative[2]}"
    if not _NUMBER[mark].fullmatch(text):
        return None
    return float(re.sub(f"[{_OTHER[mark]}{_SPACERS}]", "", text).replace(",", "."))


def is_word(text: str) -> bool:
    """Whether text that is no number stands for a missing reading, rather than a mistyped one.

    `Bad`, `-`, `#DIV/0!` and `Error 503` do. `1.0o2`, `l.02`, `12 kvar` and `ca. 1.5` do not.
    """
    if not re.search(r"\d", text):
        return True
    return bool(re.search(r"[^\W\d]{3}", text)) and not re.search(r"^[-+−(.,\s]*\d|\d[.,]\d", text)


class Numbers:
    """Reads the numbers of one table, which has one decimal mark.

    Attributes:
        mark: The decimal mark, or None while no cell has shown it.
        grouped: A cell that was read as thousands only because of the mark, or "".
    """

    def __init__(self, mark: str | None = None) -> None:
        self.mark, self.grouped = mark, ""
        self._votes = _DECISIVE if mark else 0

    @property
    def settled(self) -> bool:
        return abs(self._votes) >= _DECISIVE

    def learn(self, cells: Sequence[str]) -> None:
        """Take the decimal mark that most cells so far show: 0,5 shows it, and 1,234 does not."""
        self._votes += sum((parse(c, ",") is None) - (parse(c, ".") is None) for c in cells)
        self.mark = "." if self._votes > 0 else "," if self._votes < 0 else None

    def one(self, text: str) -> float:
        """One cell's number, or NaN for a word. ValueError says what is wrong with any other."""
        mark = self.mark or "."
        value, other = parse(text, mark), parse(text, _OTHER[mark])
        if value is None and is_word(text):
            return np.nan
        if value is None:
            why = "" if other is None else f" with the decimal mark {mark!r} of the other cells"
            raise ValueError(f"{text[:40]!r} is not a number{why}. Correct it, or leave it empty.")
        if other is not None and abs(other) < abs(value):
            if self.mark is None:
                raise ValueError(
                    f"{text!r} may be {other:g} or {value:g}. Give the decimal mark as an "
                    "option, or save the file with decimal points and no thousands separators."
                )
            self.grouped = self.grouped or text
        return value
