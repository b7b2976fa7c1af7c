"""Runs the manual: each page's Python blocks and console commands, in order, in an empty folder."""

import re
import shlex
import textwrap
from pathlib import Path

import matplotlib
import pytest
from click.testing import CliRunner

from gridinv.benchmark.runner import PARTS
from gridinv.cli import commands
from gridinv.inference.statuses import REASONS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (?:scripts/)?gridinv\b(.*)", re.MULTILINE)
EXTRAS = ("mosaik", "mosaik_api_v3", "opendssdirect", "dask", "distributed", "power_grid_model")


def steps(text):
    """Each Python block, padded so that its line numbers are the page's, and each command."""
    for block in BLOCK.finditer(text):
        body = textwrap.dedent(block[3])
        if block[2] == "python":
            yield "\n" * text.count("\n", 0, block.start(3)) + body
        elif block[2] == "console":
            for line in COMMAND.findall(body.replace("\\\n", " ")):
                yield shlex.split(line, comments=True)


def run_command(words):
    stdin = None
    if "<" in words:
        stdin = Path(words.pop(words.index("<") + 1)).read_text()
        words.remove("<")
    target = Path(words[-1]) if words[-2:-1] == [">"] else None
    done = CliRunner().invoke(commands, words[:-2] if target else words, stdin, None, False)
    assert done.exit_code == 0, f"gridinv {shlex.join(words)}\n{done.output}"
    if target:
        target.write_text(done.stdout)


def test_the_steps_of_a_page_are_found_in_order():
    page = "```console\n$ scripts/gridinv a \\\n -o 'b c'\nout\n```\n```sh\n$ gridinv no\n```\n"
    assert list(steps(page + "```python\nx = 1\n```\n")) == [
        ["a", "-o", "b c"],
        9 * "\n" + "x = 1\n",
    ]


@pytest.mark.usefixtures("shared_training")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_runs(page, tmp_path, tmp_path_factory, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRIDINV_CACHE", str(tmp_path_factory.getbasetemp() / "docs-cache"))
    namespace = {"__name__": "__main__"}
    try:
        for step in steps(page.read_text(encoding="utf-8")):
            if isinstance(step, str):
                exec(compile(step, page, "exec"), namespace)
            else:
                run_command(step)
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        pytest.skip(f"{error.name} is not installed")


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_map_of_the_code_names_every_folder_and_no_missing_file():
    named = set(re.findall(r"`([\w./-]+)`", prose(ROOT / "docs/code.md")))
    paths = [name for name in named if "/" in name.strip("/") or name.endswith(".py")]
    package = ROOT / "gridinv"
    assert [p for p in paths if p != "gridinv/cases" and not exists(p, ROOT, package)] == []
    parts = {path.relative_to(package).parts[0] for path in package.rglob("*.py")}
    assert parts - named == {"__init__.py", "__main__.py"}


def exists(name, *folders):
    return any((folder / name).exists() for folder in folders)


def test_every_part_of_the_benchmark_and_every_reason_has_its_row():
    benchmarks, method = (prose(ROOT / "docs" / name) for name in ("benchmarks.md", "method.md"))
    assert [name for name in PARTS if f"\n| `{name}` |" not in benchmarks] == []
    assert [text for text in REASONS.values() if text and f"| {text} |" not in method] == []
