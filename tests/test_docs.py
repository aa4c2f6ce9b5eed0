"""Run every `python` and `sh` block in the docs. `console` blocks need external data or take long, and are skipped."""

import doctest
import importlib
import re
import shlex
import sys
from pathlib import Path

import pytest

from tschorus.cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
CODE_BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
PAGES = sorted(DOCS.rglob("*.md"))
PAGES_WITH_EXAMPLES = [page for page in [ROOT / "README.md", *PAGES] if CODE_BLOCK.search(page.read_text("utf-8"))]
MODULES_WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, {})
            continue
        for line in code.splitlines():
            monkeypatch.setattr(sys, "argv", shlex.split(line))
            with pytest.raises(SystemExit) as exit_info:
                main()
            assert exit_info.value.code == 0, line


def test_readme_contains_example_script_commands():
    commands = [line for line in (ROOT / "scripts" / "example").read_text().splitlines() if line.startswith("tschorus")]
    assert len(commands) == 3
    assert "\n".join(commands) in (ROOT / "README.md").read_text("utf-8")


@pytest.mark.parametrize("module_name", MODULES_WITH_DOCTESTS)
def test_docstring_examples_pass(module_name):
    failed_count, attempted_count = doctest.testmod(importlib.import_module(module_name))
    assert attempted_count
    assert not failed_count
