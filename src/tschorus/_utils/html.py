"""Renders HTML pages. Templates escape all text and charts are inline SVG, so a page needs no script.

This is a module of its own so that only code that writes a page imports Jinja.
"""

import os
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tschorus._utils.atomic_write import atomic_write


def write_html(template_directory: str, template: str, context: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Render `template`, from `template_directory` within this package, to `path`."""
    environment = Environment(
        loader=PackageLoader("tschorus", template_directory),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["count"] = "{:,}".format
    page = environment.get_template(template).render(context)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
