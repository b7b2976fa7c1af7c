"""The words of exports: what a header says of its column, and what a channel measures."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from gridinv.physics.quantities import QUANTITIES
from gridinv.readings.units import ENERGIES, unit_named


def _each(words: str, meaning: str) -> dict[str, str]:
    return dict.fromkeys(words.split(), meaning)


SENSOR_HEADERS = {"name", "sensor", "sensorname", "tag", "tagname", "point"}
ROLES = {
    **_each("time timestamp datetime ts localtime timeutc", "time"),
    **_each("date day datum", "date"),
    **_each("from to start end begin tstart tend von bis zeit uhrzeit zeitstempel", "time"),
    **_each("timezone tz utcoffset timezoneoffset tzoffset", "zone"),
    **_each("period interval periodnumber intervalnumber settlementperiod hourending", "period"),
    **dict.fromkeys([*SENSOR_HEADERS, "meter"], "name"),
    **_each("value reading readvalue intervalvalue wert", "value"),
    **_each("unit units uom unitofmeasure unitofmeasurement einheit", "unit"),
    **_each("channel register direction flowdirection flow obis suffix nmisuffix", "channel"),
    **_each("consumptioncategory measurementquantity parameter variable metric", "channel"),
    "phase": "phase",
    **_each("tariff rate tou timeofuse", "tariff"),
    "ignore": "ignore",
}
"""The role of each header that is no sensor's name, by its `bare` form."""
_METER = re.compile(
    r"(meter(ingpoint|point|serial)?|nmi|mpan(core)?|icp|ean|esi|lcl|customer|premise|household|home"
    r"|house|serial|device|site|account|(service|usage|supply|connection)point|load|zählpunkt|)"
    r"(?P<kind>id|name|number|no|nr|code|ref|reference)?"
)
_SOUND = {"valid", "validity", "validated", "good", "ok", "actual"}
_UNSOUND = {"invalid", "estimated", "estimate", "substituted", "bad", "error", "questionable"}
_FLAGS = {"quality", "qual", "qc", "flag", "flags", "status", "validation"} | _SOUND | _UNSOUND
_ABOUT_FLAGS = {"data", "reading", "read", "value", "interval", "is", "code", "method", "indicator"}
_ABOUT_FLAGS |= {"result", "state", "type", "or", "vee", "measurement"}
_GOOD = {"normal", "true", "yes", "measured", "g", "a", "y", "act", "passed"} | _SOUND
_OPC_GOOD = range(192, 220)  # OPC DA's quality codes; lower ones are uncertain or bad
_EDGES = _each("start starting from begin beginning tstart von beginn", "start")
_EDGES |= _each("commence commencing", "start")
_EDGES |= _each("end ending to until finish stop tend bis ende", "end")
_SPANS = {
    "interval",
    "period",
    "hour",
    "half",
    "valid",
    "reading",
    "utc",
    "local",
    "at",
    "of",
    "dt",
}
_WORD = re.compile(r"[A-Z]?[a-zäöüß]+|[A-Z]+(?![a-z])")

_IMPORT = "import imports imported imp delivered del forward fwd consumption consumed usage bezug"
_IMPORT += " bought purchased offtake"
_EXPORT = "export exports exported exp received rec reverse rev generation generated feedin out"
_EXPORT += " solar pv production produced returned injection injected sold togrid"
_SIGNS = dict.fromkeys(f"{_IMPORT} fromgrid in lag lagging inductive ind".split(), 1)
_SIGNS |= dict.fromkeys(f"{_EXPORT} lead leading capacitive cap einspeisung".split(), -1)
_TARIFF = re.compile(r"(on|off|mid)?peak|shoulder|day|night|ht|nt|(t|tariff|rate|tou)(\d|[a-d])")
_PART = re.compile(
    rf"(?i)[ _.-]*(?<![a-z\d])(feed[ _-]in|{'|'.join(_SIGNS)}|(?:on|off|mid)?[ _-]?peak|shoulder"
    r"|day|night|ht|nt|(?:t|tariff|rate)[ _]?[1-8]"
    r"|[eb][12]|[ar][-+]|[1-4]\.(?:8|29)\.\d)(?![a-z\d])"
)
_CIRCUIT = re.compile(r"general|(controlled|cl)\d?|\d")
_KINDS = _each("voltage volts volt v u vrms spannung", "v") | _each("current amps irms", "i")
_KINDS |= _each("active real p wirkenergie", "p") | _each("reactive q blindenergie", "q")
_OTHER = re.compile(
    r"min|max|minimum|maximum|lowest|highest|apparent|[km]?vah?|factor|pf|frequency|hz|thd|angle"
    r"|cost|price|charge|temperature|nominal|rated|neutral|forecast|sag|swell|count|capacity|ignore"
    r"|estimated|daily|monthly"
)
_FILLERS = {"energy", "power", "average", "avg", "mean", "rms", "total", "demand", "interval"}
_FILLERS |= {"value", "reading", "load", "phase", "electric", "net", "cumulative", "register"}
_SHORTHAND = [
    (r"\b(?:\d+-\d+:)?(\d+)\.(\d+)\.(\d+)(?:\*\d+|\.255)?", lambda match: _obis(*match.groups())),
    (r"\b([APRQ]) ?([-+])(?!\w)|(?<!\w)([-+])([APRQ])\b", lambda match: _signed(match[0])),
    (r"[(\[]\s*A\s*[)\]]", " amps "),
    (r"(?i)\b([km])[ .-]?(w|var|v)(?:[ .·-]?(h))?\b", r"\1\2\3"),
    (
        r"(?i)(kwh|kvarh?|kvah?|mwh|mvarh?)|(?<![a-z])([km]w|kv)(?![a-z])",
        lambda m: f" {m[0].lower()} ",
    ),
    (r"(?<=[a-z])(?=[A-Z])|_", " "),
    (r"(?i)\bq([123])\b(?=.*var\b)", r"q l\1"),  # with an energy, these are quadrants
    (r"(?i)\bq([34])\b", r"export kvarh \1"),
]
_JOINED = [
    (r"\b(on|off|mid|feed|to|from)\W*(?:the )?(peak|in|grid)\b", r"\1\2"),
    (r"\b(tariff|rate|tou|controlled|cl)(?: load)?\W*(\d|[a-d])\b", r"\1\2"),
    (r"\b(?:phase|ph|line)\W*(?:l(?=\d))?([123abc]{1,2})\b", r"l\1"),
    (r"\bl([123abc])\W*(?:l([123abc])|n)\b", r"l\1\2"),
    (r"\b([vui])l?([123abc]{1,2})n?\b|\b(p)l?([123abc])\b|\b(q)l?([abc])\b", r"\1\3\5 l\2\4\6"),
    (r"\b([abc]|ab|bc|ca)n?\b(?!\+)", r"l\1"),
]
# The suffixes of Australia's metering, the categories of Ausgrid's exports, and Britain's codes.
_CODES = {"e": "import kwh", "b": "export kwh", "q": "import kvarh", "k": "export kvarh"}
_CODES |= {"n": "net kwh", "gc": "general import", "gg": "generation"}
_CODES |= {"ai": _CODES["e"], "ae": _CODES["b"], "ri": _CODES["q"], "re": _CODES["k"]}


def _one_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(sorted(words, key=len, reverse=True)))


# A database's headers often have one letter case and nothing between their words.
_OF_TIMES = _one_of([*_EDGES, *_SPANS, "time", "date", "datetime", "timestamp", "dttm", "read"])
_OF_CHANNELS = _one_of(
    word for word in (*_SIGNS, *_KINDS, *_FILLERS, "min", "max") if len(word) > 2
)


class Meaning(NamedTuple):
    """What a channel measures.

    Attributes:
        kind: A `measurement_type`; `other` for what is of no use here; "" if its name does not say.
        sign: 1 for import, −1 for export, and 0 for a net or anything else.
        tariff: Its time of use. The tariffs of one circuit add up to its total.
        circuit: Its share of the customer's load, such as a controlled load.
        net: Whether it is called a net.
        cumulative: Whether it is called a register's count.
        exact: Whether all the words of its name are known.
    """

    kind: str = ""
    unit: str = ""
    phase: str = ""
    sign: int = 0
    tariff: str = ""
    circuit: str = ""
    net: bool = False
    cumulative: bool = False
    exact: bool = False

    @property
    def is_channel(self) -> bool:
        return self.kind != "other" and bool(
            self.kind or self.sign or self.tariff or self.circuit or self.net
        )

    def as_part(self) -> "Meaning":
        """Without what does not tell two parts of a sensor apart, such as the size of the unit."""
        energy = self.unit in ENERGIES
        return self._replace(unit="energy" * energy, cumulative=False, exact=True)

    def __str__(self) -> str:
        sign = {1: "import", -1: "export", 0: "net" * (self.kind in ("p", "q"))}[self.sign]
        kind = {"p": "P", "q": "Q", "v": "voltage", "i": "current"}.get(self.kind)
        phase, unit = self.phase and f"on phase {self.phase}", self.unit and f"in {self.unit}"
        return " ".join(filter(None, (self.tariff, sign, kind, phase, unit)))


def bare(header: object) -> str:
    """A header without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(header).casefold())


def words_of(header: str) -> list[str]:
    return _apart(map(str.lower, _WORD.findall(header)), _OF_TIMES)


def _apart(words: Iterable[str], known: re.Pattern[str]) -> list[str]:
    """Split each word that is made of known ones, such as `starttime`."""
    pairs = ((word, known.findall(word)) for word in words)
    return [own for word, parts in pairs for own in (parts if "".join(parts) == word else [word])]


def without_remark(header: str) -> str:
    """Without what is in brackets at its end, or the number that pandas gives a repeated header."""
    return re.sub(r"(?s)\s*[(\[][^()\[\]]*[)\]]$", "", re.sub(r"\.\d+$", "", header))


@lru_cache(1 << 12)
def role_of(header: str) -> str | None:
    """A header's role. Any with the word time or date has that one: `IsoDatetime`, `read_date`."""
    plain, words = bare(stem := without_remark(header)), set(words_of(stem))
    if not words or plain in ROLES:
        return ROLES.get(plain)
    if words & _FLAGS and words <= _FLAGS | _ABOUT_FLAGS:
        return "quality"
    if re.fullmatch(r"(channel|register|obis)(id|name|number|code|type)", plain):
        return "channel"
    if plain and _METER.fullmatch(plain):
        return "name"
    timed = any(
        word == "time" or word.endswith(("datetime", "timestamp", "dttm")) for word in words
    )
    edged = bool(words & _EDGES.keys()) and words - _EDGES.keys() <= _SPANS
    role = (
        "time"
        if timed or edged
        else "date"
        if any(word.endswith("date") and word not in ("update", "validate") for word in words)
        else None
    )
    return None if role and ("zone" in words or meaning_of(header).unit) else role


def edge_of(header: str) -> str:
    """Whether a header of times says `start` or `end`, or "" if neither."""
    return next((_EDGES[word] for word in words_of(header) if word in _EDGES), "")


def flagged_by(header: str) -> str | None:
    """What a header such as `v1_quality` or `QC v1` has the flags of."""
    flag = r"(?:quality(?:[\W_]*(?:flag|code))?|qual|qc|flag|status|valid(?:ity)?|estimated)"
    match = re.fullmatch(rf"(?is)(.+?)[\s_.(\[-]*{flag}[)\]]?|{flag}[\W_]*(.+?)[)\]]?", header)
    return match and (match[1] or match[2])


def is_flag(text: str) -> bool:
    """Whether a cell can only be a quality flag."""
    return text.casefold() in _SOUND | _UNSOUND


def is_good(flag: str, header: str) -> bool | None:
    """Whether a flag vouches for its reading, as an empty one does. None for a bare 0 or 1."""
    word, said = bare(flag.removesuffix(".0")), set(words_of(header))
    answer = {"1": True, "true": True, "yes": True, "y": True}.get(word)
    answer = False if word in ("0", "false", "no", "n") else answer
    if answer is not None and bool(said & _SOUND) != bool(said & _UNSOUND):
        return answer == bool(said & _SOUND)
    if word.isdecimal():
        return None if answer is not None else int(word) in _OPC_GOOD
    return not flag or word in _GOOD or (word.startswith("good") and "substitut" not in word)


@lru_cache(1 << 12)
def meaning_of(label: str) -> Meaning:
    """From a header such as `Import (kWh)`, or a channel's name such as `E1` or `1-0:1.8.0`."""
    for pattern, spelt in _SHORTHAND:
        label = re.sub(pattern, spelt, label)  # type: ignore[call-overload]
    label = re.sub(r"\b(?:([ebkn]|q(?=[12]))(\d)|(g[cg]|[ar][ie]))\b", _code, label.lower())
    for pattern, spelt in _JOINED:
        label = re.sub(pattern, spelt, label)
    words = _apart(re.findall(r"[^\W_]+", label), _OF_CHANNELS)
    units = [
        unit
        for word in words
        if (unit := unit_named(word)) and unit not in QUANTITIES["position"].units
    ]
    unit = units[-1] if units else ""
    kinds = [k for k in "vpqi" if ENERGIES.get(unit, unit) in QUANTITIES[k].units]
    kind = [*kinds, *(_KINDS[word] for word in words if word in _KINDS), ""][0]
    phases = [word[1:] for word in words if re.fullmatch(r"l[123abc]{1,2}", word)]
    tariffs, circuits = (list(filter(own.fullmatch, words)) for own in (_TARIFF, _CIRCUIT))
    known = {*tariffs, *circuits, *(f"l{phase}" for phase in phases), *_SIGNS, *_KINDS, *_FILLERS}
    if kind in ("v", "i"):
        phases, circuits = phases or [own for own in circuits if own in "123"], []
    if any(map(_OTHER.fullmatch, words)) or (tariffs and (kind in ("v", "i") or "demand" in words)):
        return Meaning("other", exact=True)
    # What is delivered to the grid is an export, whatever else is called delivered.
    said = {"togrid", "fromgrid"}.intersection(words) or set(words) - {"in"}
    signs = {_SIGNS[word] for word in said if word in _SIGNS}
    return Meaning(
        kind,
        unit,
        "".join(phases[:1]).translate(str.maketrans("123", "abc")),
        0 if kind in ("v", "i") or "net" in words else sum(signs or ["in" in words]),
        " ".join(tariffs),
        " ".join(dict.fromkeys(circuits)),
        "net" in words,
        "cumulative" in words,
        all(word in known or unit_named(word) for word in words),
    )


def split_parts(name: str) -> tuple[str, str]:
    """A name without its direction and tariff, and those: `shop` and `import` for `shop_import`."""
    name = re.sub(r"(?<=[a-z\d])(?=(?:Im|Ex)port)", " ", name)
    stem = re.sub(r"\(\)|\[\]", "", _PART.sub("", name)).strip(" _.-")
    return stem or "net", " ".join(_PART.findall(name))


def _code(match: re.Match[str]) -> str:
    """The code's own unit yields to any that is given, as the last one counts."""
    return f" {_CODES[match[1] or match[3]]} {match[2] or ''} "


def _signed(text: str) -> str:
    kind = "active" if text.strip("-+ ") in "AP" else "reactive"
    return f" {kind} {'import' if '+' in text else 'export'} "


def _obis(quantity: str, processing: str, tariff: str) -> str:
    """The words for an OBIS code C.D.E, as IEC 62056-61 assigns them."""
    phase, own = divmod(int(quantity), 20)
    names = {1: "import kwh", 2: "export kwh", 3: "import kvarh", 4: "export kvarh", 16: "net kwh"}
    names |= {5: "import kvarh 1", 6: "import kvarh 2", 7: "export kvarh 3", 8: "export kvarh 4"}
    name = (names | {11: "amps", 12: "volts"}).get(own, "ignore")
    if phase > 3 or int(processing) not in (4, 5, 7, 8, 9, 24, 25, 27, 28, 29):
        return " ignore "
    name = name if int(processing) in (8, 9, 29) else name.replace("kwh", "kw").replace("rh", "r")
    return (
        f" {name} {f'l{phase}' * bool(phase)} {f'tariff{tariff}' * (own < 11 and tariff != '0')} "
    )
