"""A MATPOWER `.m` file, read as data.

matpowercaseframes reads the tables, and passes over all else. But most of MATPOWER's distribution
cases hold ohms and kW, and rescale them in their last lines. So arithmetic on the tables' entries
is worked out here, and any other statement that could change the case is refused.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matpowercaseframes.constants import BUS_TYPES, COLUMNS
from matpowercaseframes.reader import parse_file

from gridinv.errors import GridError

TABLES = ("bus", "gen", "branch")
NAMES = ("bus_name", "genfuel")
_LONGEST_FORMULA = 500
_TEXT = r"'(?:[^'\n]|'')*+'|\"[^\"\n]*+\""
_TOKEN = re.compile(
    rf"(?P<skip>^[ \t]*+%\{{[ \t]*+\n(?s:.*?)(?:^[ \t]*+%\}}|\Z)|[%#].*+|\.\.\..*+\n?)|{_TEXT}"
    r"|(?P<open>[\[({])|(?P<close>[\])}])|(?P<end>[;,\n])|[^%#.'\"\[\](){};,\n]++|.",
    re.MULTILINE,
)
_IDLE = re.compile(r"end|endfunction|define_constants|\[[\w\s,~]*+\]\s*=\s*idx_\w+(\(\))?")
_CONSTANTS = {name: k + 1.0 for table in TABLES for k, name in enumerate(COLUMNS[table])}
_CONSTANTS |= BUS_TYPES | {"pi": np.pi, "Inf": np.inf, "inf": np.inf, "NaN": np.nan}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"sqrt": np.sqrt, "abs": np.abs, "sin": np.sin}
_FUNCTIONS |= {"cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos}
# MATLAB's elementwise .* and ./ are parsed as @ and //.
_SPELLING = {".*": "@", "./": "//", ".^": "**", "^": "**", ":": "..."}
_OPERATORS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((ast.Mult, ast.MatMult), operator.mul),
    **dict.fromkeys((ast.Div, ast.FloorDiv), operator.truediv),
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def read_script(path: Path) -> dict[str, Any]:
    """The case's fields. Those that take no part in a power flow are None."""
    case = _Case()
    for line, statement in _statements(path.read_text("utf-8-sig", "replace")):
        if statement == "return":
            break
        try:
            with np.errstate(all="ignore"):
                case.take(statement)
        except (ValueError, LookupError, SyntaxError, TypeError) as error:
            raise GridError(
                f"{path}, line {line}: {' '.join(statement[:60].split())!r} is neither a table of "
                "numbers, in rows of one length, nor plain arithmetic, and the file is not run. "
                "In MATPOWER, write it out with savecase('plain.m', loadcase(...))."
            ) from error
    return case.fields


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each statement without its comments, and the line that it starts on."""
    parts: list[str] = []
    depth, line, start = 0, 1, 1
    for token in _TOKEN.finditer(text + "\n"):
        line += token[0].count("\n")
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if token.lastgroup == "end" and not depth:
            if statement := "".join(parts).strip():
                yield start, statement
            parts, start = [], line
        else:
            parts.append(" " if token.lastgroup == "skip" else token[0])
    if parts:  # a bracket is still open
        yield start, "".join(parts)[:60] + "\0"


class _Case:
    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self._numbers = {name: np.float64(value) for name, value in _CONSTANTS.items()}
        self._struct = "mpc"

    def take(self, statement: str) -> None:
        target, equals, value = (part.strip() for part in statement.partition("="))
        if _IDLE.fullmatch(statement):
            return
        if not equals or statement.endswith("\0"):
            raise ValueError
        if header := re.fullmatch(r"function\b\s*\[?([\w\s,]+)\]?", target):
            if self.fields:
                raise ValueError
            self._struct = header[1].strip()
            return
        # Version 1 of the format has no struct.
        prefix = "" if "," in self._struct else rf"{self._struct}\."
        field = re.match(rf"{prefix}(\w+)", target)
        if field is None or not (prefix or field[1] in re.findall(r"\w+", self._struct)):
            if not target.isidentifier() or target == self._struct:
                raise ValueError
            self._numbers[target] = self._number(value)
        elif field[1] not in (*TABLES, "baseMVA"):
            names = [text[1:-1].replace("''", "'") for text in re.findall(_TEXT, value)]
            self.fields[field[1]] = names if field[0] == target and field[1] in NAMES else None
        elif field[0] != target:
            table, cells = self._cells(self._parse(target))
            table[cells] = self._value(self._parse(value))
        elif field[1] == "baseMVA":
            self.fields["baseMVA"] = self._number(value)
        else:
            self.fields[field[1]] = self._table(value)

    def _table(self, text: str) -> np.ndarray:
        if text[0] + text[-1] != "[]" or text.count("]") > 1:
            raise ValueError
        lines = text.replace(";", "\n").replace(",", " ")
        rows = parse_file("table", f"mpc.table = {lines};")
        cells = [[self._number(c) if isinstance(c, str) else c for c in row] for row in rows]
        return np.array(cells, dtype=float, ndmin=2)

    def _parse(self, text: str) -> ast.expr:
        if len(text) > _LONGEST_FORMULA or re.search(r"@|//|\*\*", text):
            raise ValueError
        text = re.sub(r"(?<=\w)\s+(?=\w)", ",", text.replace(f"{self._struct}.", ""))
        for theirs, ours in _SPELLING.items():
            text = text.replace(theirs, ours)
        return ast.parse(text, mode="eval").body  # a syntax tree, which nothing compiles

    def _number(self, text: str) -> np.float64:
        return np.float64(self._value(self._parse(text)).item())

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number) | float(number)):
                return np.float64(str(number))
            case ast.Name("baseMVA") if "baseMVA" in self.fields:
                return self.fields["baseMVA"]
            case ast.Name(name):
                return self._numbers[name]
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._value(operand))
            case ast.BinOp(_, ast.Pow(), ast.BinOp(_, ast.Pow())):  # MATLAB groups it leftwards
                raise ValueError
            case ast.BinOp(left, how, right):
                a, b = self._value(left), self._value(right)
                by_matrix = isinstance(how, ast.Div) or (isinstance(how, ast.Mult) and a.size > 1)
                if b.size > 1 and (by_matrix or (a.size > 1 and a.shape != b.shape)):
                    raise ValueError
                return _OPERATORS[type(how)](a, b)
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](self._value(argument))
        table, cells = self._cells(node)
        return table[cells]

    def _cells(self, node: ast.expr) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        match node:
            case ast.Call(ast.Name(name), [rows, columns], []) if name in TABLES:
                table = self.fields[name]
                return table, np.ix_(*map(self._places, (rows, columns), table.shape))
        raise ValueError

    def _places(self, node: ast.expr, count: int) -> list[int]:
        if isinstance(node, ast.Constant) and node.value is ...:
            return list(range(count))
        items = node.elts if isinstance(node, ast.List) else [node]
        places = [self._value(item).item() for item in items]
        if len(places) > count or not all(1 <= k <= count and k.is_integer() for k in places):
            raise ValueError
        return [int(k) - 1 for k in places]
