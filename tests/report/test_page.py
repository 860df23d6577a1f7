"""The page, in a real browser."""

import os
import shutil
from itertools import pairwise

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from gradstore import report
from gradstore import tensorlogic as tl


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, store, tmp_path):
    """Opens a report. At the end, it has asked for no other file and has logged no error."""
    context, events, file = browser.new_context(offline=True), [], tmp_path / "report.html"

    def open_report(*revisions):
        report.write(store, *revisions, path=file)
        page = context.new_page()
        page.on(
            "request",
            lambda request: request.url.startswith(("blob:", "data:", file.as_uri())) or events.append(request.url),
        )
        page.on("console", lambda message: message.type == "error" and events.append(message.text))
        page.on("pageerror", events.append)
        page.goto(file.as_uri())
        page.wait_for_selector("body.drawn")
        return page

    yield open_report
    context.close()
    assert events == []


def section(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title)).first


def drawn(page, chart):
    return page.evaluate(f"document.getElementById('{chart}').data")


def test_the_page_shows_two_runs_and_where_they_part(store, visit, rng):
    for step in range(40):
        value, meta = {"w": rng.normal(size=(40, 40)), "b": rng.normal(size=40)}, {"loss": 4 - step / 10}
        store.put(value, ref="good", meta=meta)
        value["b"][3] += {20: 1e3, 30: np.nan}.get(step, 0)
        store.put(value, ref="bad", meta=meta)
    store.put(value, parent=["good", store.put(value, parent="good@35", ref="side")], ref="good")
    page = visit("good", "bad")

    assert "At step 20: 'b' differs." in section(page, "Where they part").inner_text()
    assert section(page, "Where they part").locator("td").all_inner_texts()[3:6] == ["1", "[3]", "1e+03"]
    assert [trace["y"][10] for trace in drawn(page, "loss")] == [3, 3]
    assert drawn(page, "norm")[1]["y"][20] == pytest.approx(tl.table(store, "bad")["norm"][20], rel=1e-5)
    assert drawn(page, "norm")[2]["x"] == [30]
    assert drawn(page, "heat-1")[0]["z"][1][20] > 2
    assert [step for step, cell in enumerate(drawn(page, "heat-1")[1]["z"][1]) if cell] == [30]
    assert [row.split()[:3] for row in section(page, "Findings").locator("tbody tr").all_inner_texts()] == [
        ["20", "spike", "b"],
        ["30", "nonfinite", "b"],
    ]
    assert section(page, "Bytes by tensor").locator("td").all_inner_texts()[3] == "524.8 kB"
    assert {"good", "bad", "side"} <= set(page.locator("#dag .textpoint").all_text_contents())
    assert page.locator("#dag .xtick text").all_text_contents() == ["0", "19", "20", "35", "36", "39", "40"]
    assert sum(trace.get("line", {}).get("dash") == "dot" for trace in drawn(page, "dag")) == 1
    assert (page.locator("#loss .scatterlayer path.js-line").count(), page.locator(".hm image").count()) == (2, 4)

    box = page.locator("#loss .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 50, steps=4)
    page.mouse.up()
    for chart in ("#norm", "#heat-1"):  # they zoom along
        expect(page.locator(f"{chart} .xtick text", has_text="18")).to_have_count(1)


@pytest.mark.parametrize("count", [111, 1000])
def test_the_culprit_among_many_tensors_is_on_the_first_screen(store, visit, rng, count):
    for step in range(12):
        value = {f"layers.{number}.weight": rng.normal(size=4) for number in range(count)}
        store.put(value, ref="good", meta={"loss": 1.0}, codec="raw")
        factor = 1 if step < 6 else 1.001 if step < 10 else np.nan
        value = {name: each * factor for name, each in value.items()}
        value["layers.77.weight"] *= 1.25 if step >= 6 else 1
        store.put(value, ref="bad", meta={"loss": 1.0}, codec="raw")
    page = visit("good", "bad")
    assert page.locator("main p").first.inner_text().startswith("At step 6")
    labels = page.locator("#differences .ytick text").all()[::-1]  # from the top down
    boxes = [each.bounding_box() for each in labels]
    assert (labels[0].text_content(), len(boxes)) == ("layers.77.weight", 24)
    assert all(above["y"] + above["height"] <= below["y"] for above, below in pairwise(boxes))
    assert boxes[-1]["y"] < page.viewport_size["height"]
    cells = drawn(page, "differences")[0]["z"]
    assert cells[0][4:6] == [None, pytest.approx(np.log10(1.25 * 1.001 - 1), abs=0.01)]
    assert cells[-1][5] == pytest.approx(-3, abs=0.01)
    assert page.locator(".differences td").first.inner_text() == "layers.77.weight"
    assert page.locator(".run p").nth(2).inner_text().endswith(" 1 finding")

    page.hover("#norm")
    toolbar, legend = (page.locator(f"#norm .{part}").bounding_box() for part in ("modebar", "infolayer .legend"))
    assert toolbar["y"] + toolbar["height"] < legend["y"]


def test_a_report_on_one_run_begins_with_its_first_nan_and_labels_that_tensor(store, visit):
    for step in range(4):
        store.put({f"t{n}": np.full(2, np.nan if (n, step) == (401, 3) else 1.0 + step) for n in range(600)}, ref="run")
    page = visit("run")
    assert page.locator("main p").first.inner_text() == "At step 3: 't401': 2 non-finite values."
    assert "t401" in page.locator("#heat-0 .ytick text").all_text_contents()


def test_names_and_meta_stay_text(store, visit):
    names = [
        "</script><script>document.title='owned'</script>",
        "<img src=x onerror=alert(1)><b>b</b>",
        "<!--&lt;\x1b\ud800",
    ]
    ref = "<a/href='x'>%{y}$x$</a>"
    for step in range(2):
        store.put(dict.fromkeys(names, np.array([np.nan if step else 1])), ref=ref, meta={"<b>loss</b>": 1.0})
    store.put(dict.fromkeys(names, names[1]), parent=f"{ref}@0", ref="other", meta={"loss": "<b>"})
    page = visit(ref, "other")
    shown = [*names[:2], "<!--&lt;\\x1b\\ud800"]
    assert page.title() == f"{ref} and other - gradstore"
    assert page.locator("#heat-0 .ytick text").all_text_contents() == shown
    assert section(page, "Bytes by tensor").locator("td:first-child").all_inner_texts() == shown
    assert ref in page.locator("#dag .textpoint").all_text_contents()
    assert page.locator("main img, main b, main a[href], main tspan[style*=bold]").count() == 0


def test_degenerate_runs_make_a_page_too(store, visit, tmp_path):
    empty, nothing = store.put(np.zeros(0)), store.put({})
    page = visit(empty, nothing)
    assert "no tensor in common" in section(page, "Where they part").inner_text()
    assert "No version has a loss" in section(page, "Loss").inner_text()
    report.write(store, empty, empty, path=tmp_path / "same.html")
    assert "Nowhere: they agree" in (tmp_path / "same.html").read_text()
