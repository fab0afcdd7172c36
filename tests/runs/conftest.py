"""A headless browser, which opens reports as local files."""

import os
import shutil

import pytest

from rlbuffers.cli.main import main

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    """With RLBUFFERS_BROWSER set, as in CI, whatever is missing is a failure."""
    if not (program := os.environ.get("RLBUFFERS_BROWSER")):
        pytest.importorskip("plotly"), pytest.importorskip("playwright")
        program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium or Chrome: put it on PATH, or name it in RLBUFFERS_BROWSER")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of the runs under `tmp_path`. The page may ask for nothing else, and raise no error."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 1400, "height": 1000}), []

    def open_report(*options):
        out = tmp_path / "report.html"
        assert main(["report", str(tmp_path), "--out", str(out), *options]) == 0
        page = context.new_page()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda r: r.url.startswith((out.as_uri(), "blob:", "data:")) or trouble.append(r.url))
        page.goto(out.as_uri())
        return page

    yield open_report
    context.close()
    assert trouble == []
