"""Using the report: its address, zoom, keyboard, narrow windows, pictures and printing."""

import json
import re
from urllib.parse import urlencode

import pytest

from tests.runs.pages import legend, table, traces, write

SNAPSHOT = """() => ({
    fields: [...document.querySelectorAll("select, input")].map(f => f.type === "checkbox" ? f.checked : f.value),
    pressed: [...document.querySelectorAll("[aria-pressed], th")].map(b => b.ariaPressed ?? b.ariaSort),
    text: document.querySelector("main").innerText,
    plots: [...document.querySelectorAll("#curves .plot")]
        .map(p => [p.data, p.layout.xaxis.range, p.layout.yaxis.type]),
})"""


@pytest.fixture
def page(show, tmp_path):
    for env in "ab":
        for lr in (2, 10, 30):
            for seed in (0, 1):
                returns = [step + lr % 7 + seed for step in range(1, 10)]
                write(tmp_path, {"env": env, "lr": lr, "seed": seed}, range(0, 90, 10), returns, a=1, b=2)
    return show()


def drag_across(page):
    """Zooms in on the middle of the first plot, and returns its new horizontal range."""
    box = page.locator("#curves .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.2 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 0.8 * box["height"], steps=3)
    page.mouse.up()
    page.wait_for_url(re.compile("zooms="))
    return ranges(page)[0]


def ranges(page):
    return page.eval_on_selector_all("#curves .card:first-child .plot", "all => all.map(p => p.layout.xaxis.range)")


def test_the_view_survives_a_reload_going_back_and_being_sent(page):
    default, plain = page.evaluate(SNAPSHOT), page.url
    page.locator("#shown button").last.click()
    page.get_by_label("Add a column").select_option(label="a")
    page.get_by_label("Against").select_option(label="Row")
    page.get_by_label("Smooth").fill("25")
    page.get_by_label("Split by").select_option(label="env")
    page.get_by_label("Logarithmic").check()
    page.get_by_role("checkbox", name="seed").check()
    page.get_by_role("group", name="lr").get_by_role("button", name="10").click()
    page.locator("#legend button").first.click()
    zoomed = drag_across(page)
    page.select_option("#band", "range")
    assert 2 < zoomed[0] < zoomed[1] < 6 and ranges(page) == [zoomed, zoomed]
    page.get_by_label("Compare at").fill("4")
    page.keyboard.press("Enter")
    page.locator("#differ").get_by_role("button", name="lr").click()
    chosen, address = page.evaluate(SNAPSHOT), page.url
    assert chosen != default

    page.reload()
    assert page.evaluate(SNAPSHOT) == chosen
    page.goto("about:blank")
    page.go_back()
    assert page.evaluate(SNAPSHOT) == chosen
    page.click("#reset")
    assert (page.evaluate(SNAPSHOT), page.url) == (default, plain)
    page.goto(address)  # pasted into the open page
    page.wait_for_selector("#curves h3")
    assert page.evaluate(SNAPSHOT) == chosen

    page.hover("#curves .plot")
    page.locator("#curves [data-title='Reset axes']").first.click()
    page.wait_for_url(lambda url: "zooms=" not in url)
    assert ranges(page) == [pytest.approx([-0.08, 8.08])] * 2


@pytest.mark.slow
def test_an_address_outlives_new_runs_and_what_does_not_fit_is_named(page, show, tmp_path):
    page.get_by_role("group", name="lr").get_by_role("button", name="10").click()
    write(tmp_path, {"env": "a", "lr": 1, "seed": 0, "batch": 1}, [0], [0], first=1)
    show().close()
    page.reload()
    assert len(legend(page)) == 5 and not any("lr = 10" in each for each in legend(page))

    markup = "<img src=x onerror=ran=1>"
    unfit = {"shown": ["a", markup], "axis": markup, "band": "constructor", "smooth": 1e9, "split": 3, "log": "no"}
    unfit |= {"grouping": "lr", "excluded": [None], "zooms": [{"column": "a"}], "at": [], "sort": 1}
    fragment = urlencode({key: json.dumps(value) for key, value in unfit.items()}) + f"&muted=%5B%&{markup}=1"
    page.goto(f"{page.url.partition('#')[0]}#{fragment}")
    page.wait_for_selector("#address")
    assert set(page.inner_text("#address").rstrip(".").rpartition(": ")[2].split(", ")) == {*unfit, "muted"}
    assert page.locator("#curves h2").all_inner_texts() == ["a"] and page.inner_text("#count").startswith("13 runs")
    assert page.locator("img").count() == 0


@pytest.mark.slow
def test_the_keyboard_browses_columns_sorts_and_keeps_its_place(page):
    def focused():
        return page.evaluate("document.activeElement.id || document.activeElement.textContent")

    shown = page.locator("#shown button").all_inner_texts
    before = shown()
    page.focus("#add")
    for key in ("ArrowDown", "ArrowDown", "ArrowUp", "End", "b"):
        page.keyboard.press(key)
    assert shown() == before
    page.keyboard.press("Enter")
    assert shown() == [*before, "b"] and focused() == "add"
    page.keyboard.press("ArrowDown")
    page.click("#add-chosen")
    assert shown() == [*before, "b", "Iteration"]

    page.locator("#differ").get_by_role("button", name="final").press("Enter")
    assert [row[1].split()[0] for row in table(page, "differ")[1:]] == ["12.5"] * 2 + ["11.5"] * 4
    assert focused() == "final ReturnAverage"
    for order in (["2", "10", "30"], ["30", "10", "2"]):
        page.locator("#differ").get_by_role("button", name="lr").press("Enter")
        assert [row[3] for row in table(page, "differ")[1::2]] == order

    page.locator("#shown button").first.focus()
    for following in [*shown()[1:], "add"]:
        page.keyboard.press("Enter")
        assert focused() == following
    assert "No column" in page.inner_text("#empty")


@pytest.mark.slow
def test_it_says_why_nothing_changes_or_nothing_is_shown(page):
    page.get_by_label("Smooth").fill("24")  # the points are an eighth of the axis apart
    assert "Smoothing has no effect on 12 runs" in page.inner_text("#curves")
    unsmoothed = traces(page)
    page.get_by_label("Smooth").fill("25")
    assert "no effect" not in page.inner_text("#curves .card") and traces(page) != unsmoothed
    for env in "ab":
        assert page.is_hidden("#empty")
        page.get_by_role("group", name="env").get_by_role("button", name=env).click()
    assert "No run passes the filters" in page.inner_text("#empty") and page.locator(".card:visible").count() == 0


@pytest.mark.slow
def test_sixty_groups_fit_a_picture_paper_and_a_phone(show, tmp_path):
    for lr in range(60):
        for seed in (0, 1):
            write(tmp_path / "sweep", {"lr": lr, "seed": seed}, [1], [lr + seed])
    page = show()
    assert page.eval_on_selector("#differ", "table => table.parentNode.clientHeight >= table.offsetHeight")
    page.hover("#curves .plot")
    with page.expect_download() as download:
        page.locator("#curves [data-title='Save as SVG']").first.click()
    assert download.value.suggested_filename == "sweep-ReturnAverage-against-CumSteps.svg"
    download.value.save_as(saved := tmp_path / "saved.svg")
    picture = page.context.new_page()
    picture.goto(saved.as_uri())
    boxes = "all => all.map(node => ({...node.getBoundingClientRect().toJSON(), text: node.textContent}))"
    whole, axis, texts = (picture.eval_on_selector_all(part, boxes) for part in ("svg", ".xtitle", ".annotation-text"))
    assert [text["text"] for text in texts[:60]] == [f"■ lr = {lr} (2 runs)" for lr in range(60)]
    assert "one standard deviation" in texts[60]["text"]
    for text in texts:
        assert axis[0]["bottom"] <= text["top"] < text["bottom"] <= whole[0]["bottom"]
        assert 0 <= text["left"] < text["right"] <= whole[0]["right"]

    page.set_viewport_size({"width": 390, "height": 700})
    page.wait_for_selector("#band", state="hidden")
    assert sum(page.locator("#curves .plot").first.bounding_box()[part] for part in ("y", "height")) < 700
    page.click("#controls summary")
    assert page.is_visible("#band")

    page.set_viewport_size({"width": 1400, "height": 1000})
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert page.eval_on_selector("#legend", "legend => legend.scrollHeight <= legend.clientHeight")
    assert page.eval_on_selector("#legend .swatch", "swatch => getComputedStyle(swatch).printColorAdjust") == "exact"
    assert page.locator("#curves .main-svg").first.bounding_box()["width"] < 680
    assert "one standard deviation" in page.inner_text("#caption")
