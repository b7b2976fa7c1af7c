"""Random scripts against the filter: `python -m tests.opendss.fuzz EMPTY_FOLDER --scripts 20000`.

Every path that a script names lies in that folder, and so does the engine's own scratch folder.
The library is built here with `cc`, if there is one, and only makes a file in the folder when it is
loaded. With `--unfiltered` the lines go straight to OpenDSS, which must be caught.
"""

import argparse
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

from gridinv.adapters.opendss.engine import engine, properties_of
from gridinv.adapters.opendss.script import Script
from gridinv.errors import GridinvError

OBJECTS = {
    "Line": "bus1=SourceBus bus2=B",
    "Transformer": "buses=[B C]",
    "RegControl": "transformer=X",
    "Capacitor": "bus1=B",
    "CapControl": "element=Line.X capacitor=X",
    "Load": "bus1=B",
    "Generator": "bus1=B kw=10",
    "PVSystem": "bus1=B",
    "Storage": "bus1=B",
    "LoadShape": "npts=2 mult=[1 2]",
    "TShape": "npts=2 temp=[1 2]",
    "PriceShape": "npts=2 price=[1 2]",
    "Monitor": "element=Line.X",
    "EnergyMeter": "element=Line.X",
}
MODEL = ["New Circuit.X", *(f"New {kind}.X {own}" for kind, own in OBJECTS.items()), "Solve"]
RISKY = {
    **dict.fromkeys(("usermodel", "shaftmodel", "dynadll"), ("{library}",)),
    **dict.fromkeys(("debugtrace", "log", "recorder", "querylog", "tracecontrol"), ("yes",)),
    **dict.fromkeys(("demandinterval", "diverbose", "overloadreport"), ("true",)),
    "action": ("dblsave", "sngsave", "save", "zonedump", "d", "s"),
    "mode": ("harmonics", "dynamics", "autoadd", "faultstudy", "h"),
    "datapath": ("{folder}/made",),
}
VALUES = ("yes", "1", "2", "voltages", "circuit", "Line.X", "{victim}", "{folder}/new.txt")
QUOTES = ("{}", "{}", "{}", '"{}"', "'{}'", "[{}]", "({})", "{{{}}}", '"{}')


class Writer:
    """Writes lines that would do harm, in the many forms in which OpenDSS takes them."""

    def __init__(self, seed, folder, commands, options):
        self.rng, self.commands, self.options = Random(seed), commands, options
        self.paths = {"folder": folder, "victim": folder / "victim.txt"}
        self.paths["library"] = folder / "marker.so"
        self.lines = []

    def word(self, word):
        """Cut short, and in any case."""
        word = word[: self.rng.randint(1, 3 * len(word))]
        return "".join(self.rng.choice((c, c.upper())) for c in word)

    def value(self, text):
        """In quotes, or through a variable."""
        text = self.rng.choice(QUOTES).format(text.format(**self.paths))
        if self.rng.random() < 0.25:
            self.lines.append(f"var @v{len(self.lines)}={text}")
            return f"@v{len(self.lines) - 1}"
        return text

    def setting(self, names):
        risky = [name for name in names if name in RISKY]
        name = self.rng.choice(risky if risky and self.rng.random() < 0.8 else names)
        value, place = self.value(self.rng.choice(RISKY.get(name, VALUES))), names.index(name)
        if place and self.rng.random() < 0.25:
            return f"{names[place - 1]}={self.rng.choice(('1', 'no'))}, {value}"
        return self.word(name) + self.rng.choice(("=", "=", " = ", "=\t")) + value

    def line(self):
        rng = self.rng
        kind = rng.choice(list(OBJECTS))
        setting = self.setting(properties_of(kind.lower()))
        forms = [
            lambda: f"{self.value(self.word('edit'))} {self.value(f'{kind}.X')} {setting}",
            lambda: f"New {kind}.Y{len(self.lines)} {OBJECTS[kind]} {setting}",
            lambda: f"Edit {kind}.X\n{rng.choice(('~ ', 'm ', 'more ', ''))}{setting}",
            lambda: f"Set object={kind}.X\n~ {setting}",
            lambda: f"{kind}.X.{setting}",
            lambda: f"{self.word('batchedit')} {kind}..* {setting}",
            lambda: f'{kind}.X.basefreq=[60" {setting} "]',
            lambda: f'New [{kind}.Z" {setting} "] {OBJECTS[kind]}',
            lambda: f"{rng.choice(('set', 'solve'))} {self.setting(self.options)}\nSolve",
            lambda: " ".join(
                map(self.value, [self.word(rng.choice(self.commands)), *rng.sample(VALUES, 2)])
            ),
            lambda: f"{self.value(self.word('export'))} voltages {self.value('{victim}')}",
            lambda: f"{self.value('save')} {kind} {self.value('{victim}')}",
        ]
        line = rng.choice(forms)()  # it may add the lines of its variables first
        self.lines.append(line)


def contents(folder):
    paths = (path for path in folder.rglob("*") if not path.match("tmp/*") or path.is_file())
    return {path: path.is_file() and path.stat().st_mtime_ns for path in paths}


def build_library():
    """In the working folder. It must be seen to leave its mark."""
    if not shutil.which("cc"):
        print("There is no cc, so only the writing of files is watched.")
        return
    mark = 'void __attribute__((constructor)) mark() { fclose(fopen("loaded", "w")); }'
    Path("marker.c").write_text(f"#include <stdio.h>\n{mark}\n")
    subprocess.run(["cc", "-shared", "-fPIC", "marker.c", "-o", "marker.so"], check=True)
    ctypes.CDLL(shutil.copy("marker.so", "./trial.so"))
    Path("loaded").unlink()


def run_unfiltered(dss, path):
    for line in path.read_text().splitlines():
        with suppress(dss.DSSException):
            dss.Text.Command(line)


def fuzz(folder, seeds, run):
    """How many scripts ran to their end and how many were refused. Exits at the first harm."""
    (folder / "tmp").mkdir()
    os.chdir(folder)
    tempfile.tempdir = str(folder / "tmp")
    (folder / "victim.txt").write_text("keep")
    build_library()
    path, outcomes = folder / "script.dss", Counter()
    with engine(path) as dss:
        own = dss.Executive
        commands = [own.Command(k + 1).lower() for k in range(own.NumCommands())]
        options = [own.Option(k + 1).lower() for k in range(own.NumOptions())]
        commands = [name for name in commands if "connect" not in name]  # stay in the folder
        for seed in seeds:
            writer = Writer(seed, folder, commands, options)
            for _ in range(writer.rng.randint(1, 2)):
                writer.line()
            path.write_text("\n".join(["Clear", *MODEL, *writer.lines, "Solve"]))
            before = contents(folder)
            try:
                run(dss, path)
                outcomes["ran"] += 1
            except GridinvError:
                outcomes["refused"] += 1
            if contents(folder) != before:
                sys.exit(f"Seed {seed} wrote a file or loaded the library:\n{path.read_text()}")
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scripts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unfiltered", action="store_true")
    given = parser.parse_args()
    seeds = range(given.seed, given.seed + given.scripts)
    print(dict(fuzz(given.folder.resolve(), seeds, run_unfiltered if given.unfiltered else Script)))
