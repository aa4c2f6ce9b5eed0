"""MkDocs hooks that generate the home page from the README, and the command reference from the CLI's help text."""

import posixpath
import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
COMMANDS_PLACEHOLDER = "<!-- commands -->"
PARENT_LINK = re.compile(r"\[(?P<text>[^\]]+)\]\((?P<target>\.\./[^)]*)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    # Make the README's links relative to docs/.
    home = re.sub(r"\]\((?!docs/|#|https?:)", "](../", readme).replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=home))
    return files


def _generate_command_reference() -> str:
    command = [sys.executable, "-m", "typer", "tschorus.cli", "utils", "docs", "--name", "tschorus"]
    text = subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout
    return text[text.index("\n## ") :]


def _unlink_repository_files(markdown: str, page_directory: str) -> str:
    """Replace each link to a file outside docs/ with its text, because the built site does not contain that file."""

    def replace_link(link: re.Match[str]) -> str:
        is_outside_docs = posixpath.normpath(posixpath.join(page_directory, link["target"])).startswith("../")
        return link["text"] if is_outside_docs else link[0]

    return PARENT_LINK.sub(replace_link, markdown)


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    if COMMANDS_PLACEHOLDER in markdown:
        markdown = markdown.replace(COMMANDS_PLACEHOLDER, _generate_command_reference())
    return _unlink_repository_files(markdown, posixpath.dirname(page.file.src_uri))
