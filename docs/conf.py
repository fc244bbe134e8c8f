"""Sphinx's settings. The site's source is the clone itself, so that links work in both."""

import re

from sphinx.application import Sphinx

import pong_mcts

project, release = "pong-mcts", pong_mcts.__version__
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "results/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role, napoleon_use_ivar = "code", True
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings, maximum_signature_line_length = False, 90
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3

_CONTENTS = {
    "Tutorials": "docs/first-steps docs/score-it",
    "Guides": "docs/data docs/loading docs/training docs/search docs/integrations",
    "Reference": "docs/results results/README docs/methods dataset_card docs/api",
    "Development": "docs/architecture CONTRIBUTING CHANGELOG",
}
# A dict has no docstring of its own.
_TABLES = {
    "POLICIES": "Each :class:`BundledPolicy`, by its name.",
    "TASKS": "Each :class:`Task`, by its name.",
}


def setup(app: Sphinx) -> None:
    app.connect("source-read", _fit_for_the_site)
    app.connect("autodoc-skip-member", _is_generated)


def _is_generated(app: Sphinx, kind: str, name: str, member: object, *_: object) -> bool | None:
    """Leave out the members whose docstrings come from pydantic or `NamedTuple`."""
    is_field = str(member.__doc__).startswith("Alias for field")
    return True if name.startswith("model_") or is_field else None


def _fit_for_the_site(app: Sphinx, page: str, text: list[str]) -> None:
    if page == root_doc:
        for caption, pages in _CONTENTS.items():
            options = ":hidden:", f":caption: {caption}"
            text[0] += _directive("toctree", [*options, *pages.split()])
    if page == "docs/api":
        text[0] += _api_reference()
    if page == "dataset_card":  # Its picture and statistics exist only in a built dataset.
        text[0] = re.sub(r"!\[.*?(?=^## Usage)", "", text[0], count=1, flags=re.S | re.M)
        text[0] = re.sub(r"{%.*?%}", "", text[0]).replace("{{ manifest.pong_mcts }}", release)
        text[0] = text[0].replace("{{ default }}", "default")


def _directive(name: str, lines: list[str]) -> str:
    return "\n".join([f"\n```{{{name}}}", *lines, "```\n"])


def _api_reference() -> str:
    """A section for each kind of export, with its entries in alphabetical order."""
    sections: dict[str, list[str]] = {"Functions": [], "Classes": [], "Tables": [], "Errors": []}
    for name in sorted({*dir(pong_mcts)} - {"__version__"}):
        value, path = getattr(pong_mcts, name), f"pong_mcts.{name}"
        if not callable(value):
            sections["Tables"] += [f".. data:: {path}", "", f"   {_TABLES[name]}", ""]
        elif not isinstance(value, type):
            sections["Functions"] += [f".. autofunction:: {path}"]
        elif issubclass(value, Exception):
            sections["Errors"] += [f".. autoexception:: {path}"]
        else:  # Members that it inherits are shown, unless they come from another library.
            foreign = [b.__name__ for b in value.__mro__ if "pong_mcts" not in b.__module__]
            inherited = f"   :inherited-members: {', '.join(foreign)}"
            sections["Classes"] += [f".. autoclass:: {path}", inherited]
    return "".join(
        f"\n## {title}\n{_directive('eval-rst', lines)}" for title, lines in sections.items()
    )
