"""The report: one HTML file that holds its data, its scripts and plotly.js, and may load nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from importlib import resources

from rlbuffers.core.checks import require
from rlbuffers.runs.page_data import page_data
from rlbuffers.runs.reader import Run

SIGNATURE = '<meta name="generator" content="rlbuffers report">'
# They run as one script, in this order.
_SCRIPTS = (
    *("text.js", "curves.js", "data.js", "view.js", "groups.js"),  # what is shown
    *("charts.js", "pictures.js", "curve_cards.js", "bar_cards.js", "table.js", "controls.js", "page.js"),  # and how
)


def plotly_script() -> str:
    return str(require("plotly.offline", "report").get_plotlyjs())


def render(runs: Sequence[Run], notes: Sequence[str] = (), points: int = 1000) -> str:
    """The page's HTML. All text from the runs is in one block of JSON, in which every `<` is escaped."""
    page = resources.files("rlbuffers.runs") / "page"
    page_script = "\n".join(['"use strict";', *((page / name).read_text("utf-8") for name in _SCRIPTS)])
    # A browser normalises line ends before it hashes a script.
    scripts = [re.sub(r"\r\n?", "\n", script) for script in (plotly_script(), page_script)]
    hashes = (f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" for script in scripts)
    parts = {
        "signature": SIGNATURE,
        "policy": f"default-src 'none'; script-src {' '.join(hashes)}; style-src 'unsafe-inline'; img-src data: blob:",
        "style": (page / "page.css").read_text("utf-8"),
        "data": json.dumps(page_data(runs, notes, points), allow_nan=False).replace("<", r"\u003c"),
        "scripts": "\n".join(f"<script>{script}</script>" for script in scripts),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (page / "page.html").read_text("utf-8"))
