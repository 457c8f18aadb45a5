"""Runs the commands and examples of the manual, a page at a time, in a scratch folder that holds `examples`."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ranvier

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- (not run|file): ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
IN_PROCESS = re.compile(r"ranvier (?!exec|reduce)[^|<>&;$*]*")


def blocks(page):
    return [block for block in BLOCK.findall(page.read_text()) if block[0] == "file" or not block[0]]


def run_line(line):
    if IN_PROCESS.fullmatch(line):
        status, out, err = ranvier(*shlex.split(line, comments=True)[1:])
    else:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        done = subprocess.run(line, shell=True, capture_output=True, text=True, env=os.environ | {"PATH": path})
        status, out, err = done.returncode, done.stdout, done.stderr
    assert status == 0, f"{line}\n{out}{err}"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(mark or kind in ("sh", "python") for mark, _, kind, _ in blocks(page))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, (mark, name, kind, text) in enumerate(blocks(page)):
        if mark == "file":
            Path(name).write_text(text)
        elif kind == "python":
            script = tmp_path / f"example_{number}.py"  # A real file, for whatever reads its own source.
            script.write_text(text)
            exec(compile(text, script, "exec"), namespace)
        elif kind == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = [text for _, _, kind, text in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()) if kind == "python"]
    namespace = {}
    exec("\n".join(steps), namespace)
    assert list(namespace["model"].packages) == ["prefill_64", "decode_64"]
    assert namespace["profile"]["limiting_engine"] == "dma"
