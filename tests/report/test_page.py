"""The page in headless Chromium."""

import shutil

import pytest

from rollyard.chat.chat import Chat
from rollyard.report.page import render
from rollyard.report.run import read_run
from runs import request, sample, write

MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b> &amp; café'
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the page's tests need Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path, model):
    """Opens the report of some outputs, and fails the test on any request or error."""
    page, errors = browser.new_page(), []
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))

    def show(*paths, tokens=10**6):
        (file := tmp_path / "page.html").write_text(
            render([read_run(p, tokens) for p in paths], [Chat(model)] * len(paths))
        )
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield show
    page.close()
    assert not errors


def test_markup_anywhere_is_shown_as_text(show, tokenizer, tmp_path):
    ids = tokenizer.encode(MARKUP)
    samples = [
        sample(0, 0, [request(MARKUP, 0, 1)], prompt=ids, response=ids, note=MARKUP),
        sample(1, 0, [], error=MARKUP),
    ]
    page = show(write(tmp_path / "<i>.parquet", samples, model=MARKUP))
    assert page.inner_text(".tokens") == MARKUP * 2 and page.inner_text(".errors .error") == MARKUP
    assert page.inner_text(".lane span") == page.inner_text("h1 small") == MARKUP and "<i>.parquet" in page.title()
    assert page.locator("img, main script, .detail b, h1 i").count() == 0


def test_the_viewer_searches_sorts_and_colours(show, tokenizer, tmp_path):
    per_token = {"versions": [0, 0, -1, 1, 1, 1], "logprobs": [-0.01, -5, 0, -1, -1, -1]}
    samples = [sample(row, 0, [], row, response=tokenizer.encode(f"hay{row:03}")) for row in range(70)]
    samples.append(sample(70, 0, [], -1, response=tokenizer.encode("Needle"), **per_token))
    page = show(write(tmp_path / "o.jsonl", samples))
    page.get_by_role("button", name="Show more").click()
    assert page.locator(".list tr").count() == 72
    page.get_by_label("Order").select_option("Best first")
    assert page.inner_text(".detail h3").startswith("Row 69,")
    page.get_by_label("Search").fill("needle")
    page.get_by_text("1 of 71 samples", exact=True).wait_for()
    for colour, classes in (
        ("mask", "sampled sampled given sampled"),
        ("logprob", "p0 p4 given p2"),
        ("version", "v0 v0 given v1"),
    ):
        page.get_by_label("Colour").select_option(colour)
        spans = page.locator(".tokens span").all()[1:5]
        assert " ".join(span.get_attribute("class") for span in spans) == classes
    assert spans[1].get_attribute("title") == "logprob -5.00, version 0"


def test_two_runs_stand_side_by_side_and_a_sample_that_was_left_out_says_how_to_get_it(show, tmp_path):
    update = {"time": 6, "replica": "a", "event": "update", "version": 1, "seconds": 2}
    paths = [
        write(
            tmp_path / f"{end}.parquet",
            [sample(row, 0, [request("ab"[row % 2], 0, end)]) for row in range(40)],
            [update],
        )
        for end in (10, 20)
    ]
    page = show(*paths, tokens=1000)
    assert page.locator(".comparison tr").nth(1).inner_text().split() == ["Time", "10", "s", "20", "s", "2.00\u00d7"]
    assert page.locator(".headline").count() == 2 and page.locator(".lane svg").count() == 4
    (chart := page.locator(".lane svg").first).hover(position={"x": chart.bounding_box()["width"] / 4, "y": 9})
    assert "20 generating" in page.inner_text("#tip") and "Update to version 1" in page.inner_text("#tip")
    page.get_by_label("Only the").uncheck()
    page.locator(".list tr.muted").first.click()
    assert "again with --row" in page.inner_text(".detail")
