"""Runs each page's examples in order, in a temporary directory, against one real server.

A `python` block continues the page's program. An `sh` block must succeed. In a `console` block, what follows
a command is what it prints. Commands that install, build, benchmark or serve are not run, but the flags of
`gramserve serve` are parsed.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from server.cli import build_parser
from server.cli.settings_options import read_settings
from server.config import ServerSettings
from tests.support.server_process import INSTALLED_PROGRAM

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SLOW_PAGES = {"engine.md", "tokenizers.md"}

CODE_BLOCK = re.compile(r"(?ms)^```(python|sh|console)\n(.*?)^```")
SERVE_COMMAND = re.compile(r"(?m)^(?:\w+=\S+ )*gramserve (serve\b.*)")
RUNNABLE_COMMAND = re.compile(r"(?m)^(cat|curl|gramserve) ")
SKIPPED_COMMAND = re.compile(
    r"(?m)^(?:\w+=\S+ )*(make|git|pip|docker|python (-m )?benchmarks|gramserve serve)\b"
)
PRELUDE = 'set -eo pipefail; curl() { command curl --silent --show-error --fail-with-body "$@"; }\n'


def run_shell(script):
    path = f"{INSTALLED_PROGRAM.parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-c", PRELUDE + script],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def run_examples(page, url):
    """Returns what the commands printed."""
    program, printed = {"__name__": "__main__"}, ""
    for language, block in CODE_BLOCK.findall(page.read_text("utf-8")):
        code = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", url, block)
        if language == "python":
            exec(compile(code, page.name, "exec"), program)
        elif language == "console":
            for command, output in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", code):
                assert run_shell(command).stdout == output, command
        else:
            for command in SERVE_COMMAND.findall(code.replace("\\\n", " ")):
                flags = shlex.split(command.removesuffix("&"), comments=True)
                read_settings(build_parser().parse_args(flags), ServerSettings)
            if RUNNABLE_COMMAND.search(code) and not SKIPPED_COMMAND.search(code):
                result = run_shell(code)
                assert result.returncode == 0, f"{code}\n{result.stdout}"
                printed += result.stdout
    return printed


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("schema.json").write_text('{"type": "array", "items": {"type": "integer"}}')
    return tmp_path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.extended] * (page.name in SLOW_PAGES))
        for page in PAGES
        if page.name != "workbench.md"
    ],
)
def test_examples_run_without_error(page, server, working_directory):
    run_examples(page, server.url)


def test_workbench_examples_produce_the_documented_output(server, working_directory):
    page = ROOT / "docs" / "guides" / "workbench.md"
    streamed, checked = run_examples(page, server.url).splitlines()[-2:]
    assert list(json.loads(streamed)) == ["name", "age"]
    assert json.loads(checked) == json.loads(re.search(r"(?s)```json\n(.*?)```", page.read_text("utf-8"))[1])
    first, second, third = map(json.loads, Path("people.jsonl").read_text("utf-8").splitlines())
    assert (first["line"], second["id"], third["finish_reason"]) == (1, "b", "stop")
    assert list(json.loads(second["text"])) == ["name", "age"] and third["text"] in ("Yes", "No")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    def read_prose(path):
        return re.sub(r"(?ms)^```.*?^```", "", path.read_text("utf-8"))

    broken_links = []
    for name, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`.*?`", "", read_prose(page))
    ):
        target = page.parent / name if name else page
        headings = re.findall(r"(?m)^#+ (.*)", read_prose(target)) if anchor and target.is_file() else []
        anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
        if not target.exists() or (anchor and anchor not in anchors):
            broken_links.append(f"{name}#{anchor}")
    assert broken_links == []
