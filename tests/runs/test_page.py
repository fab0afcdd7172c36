"""The report in a headless browser, opened as a local file. The checks are on what Plotly was given and drew."""

import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest

import rlbuffers as rb
from tests.runs.pages import STEPS, legend, table, traces, write


def test_the_controls_group_split_filter_and_smooth(show, tmp_path):
    for env, offset in (("a", 0), ("b", 100)):
        for lr in (1, 10):
            for seed in (0, 1):
                params = {"name": f"ppo_seed{seed}", "env": env, "algo": {"lr": lr, "gamma": 0.9}, "seed": seed}
                returns = np.array([0, 0, 3, 0, 0, 0, 0, 0, 0]) + offset + lr + 2 * seed
                write(tmp_path, params, range(0, 90, 10), returns, epsilon=lr / 2)
    page = show()

    def starts():
        return [{name: y[0] for name, (_, y) in panel.items()} for panel in traces(page)]

    assert page.inner_text("#count") == "8 runs in 4 groups"
    assert starts() == [{"lr = 1, env = a": 2, "lr = 1, env = b": 102, "lr = 10, env = a": 11, "lr = 10, env = b": 111}]
    assert page.locator("#curves .card:first-child .scatterlayer path.js-line").count() >= 8
    assert table(page, "differ")[:2] == [
        ["runs", "final ReturnAverage", "algo.lr", "env", "name", "run_ID", "seed"],
        ["2", "2 ± 1.4", "1", "a", "ppo_seed0, ppo_seed1", "0, 1", "0, 1"],
    ]
    assert ["algo.gamma", "0.9"] in table(page, "same")
    for band, half in (("deviation", 2**0.5), ("error", 1), ("range", 1)):
        page.select_option("#band", band)
        outline = traces(page, "band")[0]["lr = 1, env = a"][1]
        assert (outline[0], outline[-1]) == pytest.approx((2 + half, 2 - half))
    page.select_option("#band", "runs")
    assert traces(page, "band") == [{}] and len(traces(page, "run")[0]) == 4

    page.get_by_label("Split by").select_option(label="env")
    assert starts() == [{"lr = 1": 2, "lr = 10": 11}, {"lr = 1": 102, "lr = 10": 111}]
    assert page.locator("#curves .card:first-child h3").all_inner_texts() == ["env = a", "env = b"]
    page.get_by_role("group", name="seed").get_by_role("button", name="0").click()
    assert starts() == [{"lr = 1": 3, "lr = 10": 12}, {"lr = 1": 103, "lr = 10": 112}]
    page.get_by_role("group", name="env").get_by_role("button", name="b").click(modifiers=["Shift"])
    assert starts() == [{"lr = 1": 103, "lr = 10": 112}] and page.inner_text("#count").startswith("2 of 8 runs")
    page.locator("#legend button").last.click()
    assert starts() == [{"lr = 1": 103}]
    page.get_by_role("checkbox", name="algo.lr").uncheck()
    assert starts() == [{"all runs": 107.5}]

    page.get_by_label("Smooth").fill("25")
    assert traces(page)[0]["all runs"][1][:5] == [107.5, 108.5, 108.5, 108.5, 107.5]
    page.get_by_label("Against").select_option(label="Iteration")
    assert traces(page)[0]["all runs"][0] == list(range(9))
    page.get_by_label("Logarithmic").check()
    assert page.eval_on_selector("#curves .plot", "plot => plot.layout.yaxis.type") == "log"
    page.get_by_label("Add a column").select_option(label="epsilon")
    for name in ("ReturnAverage", "StepsPerSecond"):
        page.locator("#shown button", has_text=name).click()
    assert page.locator("#curves h2").all_inner_texts() == ["epsilon"] and starts() == [{"all runs": 2.75}]

    page.hover("#curves .plot")
    with page.expect_download() as download:
        page.locator("#curves [data-title='Save as a picture']").click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
    page.get_by_role("group", name="env").get_by_role("button", name="b").click()
    assert starts() == [] and page.inner_text("#count").startswith("0 of 8 runs")


def test_runs_of_other_lengths_and_steps_share_a_band_and_a_gap_is_not_zero(show, tmp_path):
    write(tmp_path, {"seed": 0}, [0, 10, 20, 30, 40], [0, 10, None, 30, 40])
    write(tmp_path, {"seed": 1}, [5, 25], [105, 125])
    path = tmp_path / "run_0/progress.csv"
    saved = path.read_text().replace("nan", "").replace(",", ";").replace(".", ",").replace("\n", "\r\n\r\n")
    path.write_bytes(f"\ufeff{saved}5;0,".encode())
    page = show()
    x = [0, 5, 10, 20, 25, 30, 40]
    assert traces(page) == [{"all runs": (x, [0, 55, 60, 120, 125, 30, 40])}]
    assert traces(page, "whole") == [{"all runs": (x, [None, 55, 60, None, None, None, None])}]
    assert "half written" in page.inner_text("#notes") and "dotted" in page.inner_text("#curves")


def test_an_empty_cell_breaks_the_line_unless_the_column_is_logged_now_and_then(show, tmp_path):
    for seed in (0, 2):
        write(tmp_path, {"kind": "dense", "seed": seed}, range(7), [seed, 1, None, None, 4, 5, 6])
    write(tmp_path, {"kind": "sparse"}, range(7), [0, None, None, 3, None, None, 6])
    page = show()
    dense, sparse = ([0, 1, 3, 4, 5, 6], [1, 1, None, 4, 5, 6]), ([0, 3, 6], [0, 3, 6])
    assert traces(page) == traces(page, "whole") == [{"kind = dense": dense, "kind = sparse": sparse}]
    assert traces(page, "band")[0]["kind = dense"][0] == [0, 1, 1, 0, None, 4, 5, 6, 6, 5, 4]
    assert "dotted" not in page.inner_text("#curves")
    page.get_by_label("Smooth").fill("25")
    page.select_option("#band", "runs")
    assert traces(page)[0]["kind = dense"] == dense
    assert traces(page, "run")[0]["kind = dense"][1] == [2, 1, None, 4, 5, 6]


def test_it_shows_times_and_fills_beside_an_old_rlpyt_log(show, tmp_path):
    for seed in (0, 1):
        fill = {"Share": 0.25 + seed / 4, "Longest": 40 + 8 * seed, "Limit": 64}
        spent = {"environments": 1 + 2 * seed, "learning": 6}
        write(tmp_path / "new", {"seed": seed}, [1, 2], [1, 2], Time=spent, Fill={"nodes": fill}, Crops={"nodes": 1})
    (old := tmp_path / "old/run_0").mkdir(parents=True)
    (old / "params.json").write_text(json.dumps({"name": "old", "run_ID": "0", "algo": {"discount": 0.99}}))
    rows = [f"{step},{3 * step},{step},{step % 2}\r\n" for step in range(1, 101)]
    (old / "progress.csv").write_text("CumSteps,CumTrainTime,CumEvalTime,ReturnAverage\r\n" + "".join(rows))
    page = show("--points", "50")

    assert traces(page)[0]["name = old"] == ([step + 0.5 for step in range(1, 100, 2)], [0.5] * 50)
    assert "averaged down to 50 points" in page.inner_text("#count")
    labels = page.locator("#time .ytick").all_text_contents()
    shares = {part: dict(zip(labels, x, strict=True)) for part, (x, _) in traces(page, None, "#time .plot")[0].items()}
    assert shares["environments"] == {"name = new": 0.25, "name = old": 0} and shares["training"]["name = old"] == 0.75
    assert set(page.locator("#time .annotation").all_text_contents()) == {"16 s", "6.67 min"}
    fills = traces(page, None, "#fill .plot")[0]
    assert (fills["real values"][0], fills["longest"][0]) == ([0.375], [0.75])
    assert page.locator("#fill .annotation").all_text_contents() == ["48 of 64, 4 cropped"]


def test_it_shows_the_sizes_of_fields_with_no_maximum(show, tmp_path):
    for seed in (0, 1):
        fills = {
            "jobs": {"Share": 0.5, "Longest": 6, "Limit": 8},
            "nodes": {"Mean": 40 + 20 * seed, "Longest": 100 + 100 * seed},
            "empty": {"Mean": 0, "Longest": 0},
        }
        write(tmp_path / "new", {"seed": seed}, [1, 2], [1, 2], Fill=fills)
    page = show()
    bars = {name: x for name, (x, _) in traces(page, None, "#fill .plot")[0].items()}
    assert (bars["real values"], bars["mean length"]) == ([0.5, None, None], [None, 0.25, 0])
    texts = ["6 of 8", "mean 50, longest 200", "mean 0, longest 0"]
    assert page.locator("#fill .annotation").all_text_contents() == texts


def test_runs_are_not_merged_by_mistake(show, tmp_path):
    for value in (1, 1.0, "1", True):
        write(tmp_path / "a", {"x": value, "seed_steps": 5, "log_dir": repr(value)}, [1], [1])
    write(tmp_path / "a", {"x": 1, "seed_steps": 6}, [1], [1])
    assert show().inner_text("#count") == "5 runs in 4 groups"
    write(tmp_path / "b", {}, [1], [1])
    for params in tmp_path.glob("*/*/params.json"):
        params.unlink()
    assert list(traces(show())[0]) == ["(folder) = a", "(folder) = b"]


def test_the_same_parameters_and_seed_in_two_folders_are_two_experiments(show, tmp_path):
    write(tmp_path / "ppo/cartpole", {"seed": 0}, [1], [100])
    write(tmp_path / "sac/cartpole", {"seed": 1}, [1], [0])
    assert show().inner_text("#count") == "2 runs in 1 group"
    write(tmp_path / "sac/cartpole", {"seed": 0}, [1], [2])
    assert [y for _, y in traces(show())[0].values()] == [[100], [1]]


def test_names_and_values_stay_text(show, tmp_path):
    texts = [
        "</script><script>ran=1</script>",
        "<img src=x onerror=ran=1>",
        "<b>b</b><a href='#x'>a</a>",
        "<!--<script>",
    ]
    texts += ["&amp;<br>%{y}$x$", "{{scripts}}", "__proto__"]
    for text in texts:
        fill = {text: {"Share": 0.5, "Longest": 1, "Limit": 2}}
        write(
            tmp_path / "<img src=x onerror=ran=1>",
            {"k": text, text: 0},
            [1, 2],
            [1, 2],
            **{text: 1},
            Time={text: 1},
            Fill=fill,
        )
    with open(next(tmp_path.glob("*/run_0/progress.csv")), "a") as file:
        file.write("<img src=x onerror=ran=1>" + ",1" * 9 + "\n")
    page = show()
    assert page.title() == page.inner_text("h1") == "<img src=x onerror=ran=1>"
    assert "'<img src=x onerror=ran=1>' in" in page.inner_text("#notes")
    for text in texts:
        page.locator("#groups").get_by_role("checkbox", name=text, exact=True).uncheck()
    labels = {f"k = {text}" for text in texts}
    assert set(legend(page)) == labels
    assert set(page.locator("#time .ytick").all_text_contents()) == labels
    assert set(page.locator("#time .key > span").all_text_contents()) == set(texts)
    assert set(page.locator("#fill .ytick").all_text_contents()) == set(texts)
    page.eval_on_selector("#curves .plot", "plot => Plotly.Fx.hover(plot, {xval: 1})")
    page.wait_for_selector("#curves .hoverlayer .legendtext")
    assert {text.rpartition(" : ")[0] for text in page.locator("#curves .legendtext").all_text_contents()} == labels

    page.hover("#curves .plot")
    with page.expect_download() as download:
        page.locator("#curves [data-title='Save as SVG']").first.click()
    picture = ElementTree.parse(download.value.path()).getroot()
    assert {f"■ {label} (1 run)" for label in labels} <= {"".join(text.itertext()) for text in picture.iter()}
    assert download.value.suggested_filename == "img-src-x-error-ran-1-ReturnAverage-against-CumSteps.svg"

    page.get_by_label("Against").select_option(label=texts[2])
    page.get_by_label("Add a column").select_option(label=texts[2])
    page.get_by_label("Split by").select_option(label="k")
    page.reload()  # the names come back from the address
    card = page.locator("#curves .card").last
    shown = [card.locator(part).text_content() for part in ("h2", "h3", ".xtitle")]
    assert shown == [texts[2], f"k = {texts[2]}", texts[2]]
    assert page.evaluate("[typeof ran, document.querySelectorAll('img, b, a[*|href]').length]") == ["undefined", 0]


def test_the_labels_of_a_logarithmic_axis_do_not_overlap(show, tmp_path):
    for top in (14, 3000):
        with rb.RunLog(tmp_path, {"top": top}, tensorboard=False) as log:
            for step, value in enumerate((1, top)):
                log.write({STEPS: step, "ReturnAverage": 1, "lossAverage": 500 * value, "StepsPerSecond": 1})
    page = show()
    page.get_by_label("Logarithmic").check()
    for _ in range(2):
        edges = "all => all.map(label => label.getBoundingClientRect()).map(box => [box.top, box.bottom])"
        labels = sorted(page.eval_on_selector_all("#curves .card:nth-child(2) .ytick text", edges))
        assert len(labels) >= 3 and all(above[1] <= below[0] + 1 for above, below in itertools.pairwise(labels))
        page.get_by_role("group", name="top").get_by_role("button", name="3000").click()


def test_runs_with_no_parameter_in_common_have_no_such_table(show, tmp_path):
    for name in "ab":
        write(tmp_path, {"name": name}, range(3), range(3))
    page = show()
    assert not page.is_visible("#same-count")
    page.get_by_role("group", name="name").get_by_role("button", name="a").click()
    assert page.is_visible("#same-count")
