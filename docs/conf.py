"""Sphinx's settings. The site's source is the clone itself, so that links work in both."""

import re

from sphinx.application import Sphinx

from pong_mcts import __version__

project, release = "pong-mcts", __version__
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role, napoleon_use_ivar = "code", True
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings, maximum_signature_line_length = False, 90
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3


def setup(app: Sphinx) -> None:
    app.connect("source-read", _fit_for_the_site)
    app.connect("autodoc-skip-member", _is_generated)


def _is_generated(app: Sphinx, kind: str, name: str, member: object, *_: object) -> bool | None:
    """Leave out the members whose docstrings come from pydantic or `NamedTuple`."""
    is_field = str(member.__doc__).startswith("Alias for field")
    return True if name.startswith("model_") or is_field else None


def _fit_for_the_site(app: Sphinx, page: str, text: list[str]) -> None:
    if page == root_doc:  # Each of its tables of pages becomes a section of the site's contents.
        for caption, rows in re.findall(
            r"^\| (\w+) \|.*\n.*\n((?:\| \[.*\n)+)", text[0], flags=re.M
        ):
            pages = re.findall(r"^\| \[.*?\]\((\S+)\.md\) \|", rows, flags=re.M)
            text[0] += "\n".join(
                ["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"]
            )
    if page == "dataset_card":  # Its picture and statistics exist only in a built dataset.
        text[0] = re.sub(r"!\[.*?(?=^## Usage)", "", text[0], count=1, flags=re.S | re.M)
