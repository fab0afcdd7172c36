"""What the site has beyond docs/: the README and CONTRIBUTING.md, and a page of docstrings for each kind of name."""

import json
import re
import sys
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests import interface  # noqa: E402

ROOT_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
OBJECTS = {name: value for name, value in interface.public_objects().items() if callable(value)}
LISTING = "\n".join(interface.lines())


def _api_pages() -> dict[str, list[str]]:
    """The public names under each heading of docs/reference.md, and then the objects that the library returns."""
    pages = {}
    for section in interface.REFERENCE.split("\n## ")[1:]:
        names = [name for name in interface.listed(section) if name in OBJECTS or name == "rb.native"]
        if names:
            pages[section.partition("\n")[0]] = names
    returned = [name for name in interface.HANDED_OUT if OBJECTS[name].__doc__]
    return pages | {"Returned objects": returned}


API = _api_pages()


def _uri(title: str) -> str:
    return f"api/{title.lower().replace(' ', '-')}.md"


def _source(name: str) -> str:
    """Where a public name is defined, which is also its anchor."""
    value = OBJECTS.get(name)
    if value is None or not value.__qualname__.isidentifier():  # a module, or a namedarraytuple
        return name.replace("rb.", "rlbuffers.")
    return f"{value.__module__}.{value.__qualname__}"


def _entry(name: str) -> str:
    """The block that has mkdocstrings show a name, with only its public members."""
    methods = re.findall(rf"^{re.escape(name)}\.(\w+)\(", LISTING, re.MULTILINE)
    attributes = " ".join(re.findall(rf"^{re.escape(name)} has (.+)", LISTING, re.MULTILINE)).split()
    properties = [
        item for item in attributes if isinstance(getattr(OBJECTS[name], item, None), property | cached_property)
    ]
    members = [member for member in methods + properties if not member.startswith("_")]
    options = {"heading": name, "toc_label": name, "members": members, "inherited_members": members}
    options["merge_init_into_class"] = name not in interface.NOT_CONSTRUCTED
    return f"::: {_source(name)}\n    options: {json.dumps(options)}\n"


def on_config(config: MkDocsConfig) -> None:
    config.nav.append({"API": [_uri(title) for title in API]})


def on_files(files: Files, config: MkDocsConfig) -> None:
    for source, uri in ROOT_PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, uri, content=text))
    for title, names in API.items():
        files.append(File.generated(config, _uri(title), content="\n".join([f"# {title}\n", *map(_entry, names)])))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Point links at the site's copies of the root's pages, and link each `rb.name` to its docstring."""
    for source, uri in ROOT_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)*{source}", "](" + "../" * page.url.count("/") + uri, markdown)
    for name in (name for names in API.values() for name in names if name.startswith(("rb.", "rlbuffers."))):
        span = rf"`{re.escape(name)}(?:\([^`\n]*)?`"
        if page.file.src_uri == "reference.md":
            markdown = re.sub(rf"\[({span})\]\([^)]+\)", r"\1", markdown)
        markdown = re.sub(rf"(?<!\[)({span})(?!\])", rf"[\1][{_source(name)}]", markdown)
    return markdown


class FencedExamples(griffe.Extension):
    """Marks the docstrings' examples as code, which Markdown would take for quotations and prose."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)
            obj.docstring.value = re.sub(
                r"(?m)^Example:\n((?:    .*\n?|\n)+)",
                lambda example: f"```python\n{textwrap.dedent(example[1]).strip()}\n```\n\n",
                text,
            )
