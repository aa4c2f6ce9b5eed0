"""Drives the page in headless Chromium, against a server on loopback. Skipped if Chromium is not on PATH."""

import shutil
import threading
from contextlib import closing

import polars as pl
import pytest

from tschorus.labelling.app.server import PageServer
from tschorus.labelling.app.source import read_source
from tschorus.labelling.app.workspace import Workspace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
playwright_api = pytest.importorskip("playwright.sync_api")
expect = playwright_api.expect
MARKUP = "<b>a</b><img src=x>"


@pytest.fixture
def page(recordings_directory, tmp_path):
    for path in recordings_directory.iterdir():
        pl.read_csv(path).rename({"y": MARKUP}).write_csv(path)
    workspace = Workspace(read_source(recordings_directory), tmp_path / "labels.csv", tmp_path / "model.tsc")
    server = PageServer(workspace)
    thread = threading.Thread(target=server.run)
    thread.start()
    problems = []
    expect.set_options(timeout=60_000)
    try:
        with closing(workspace), playwright_api.sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])
            context = browser.new_context(viewport={"width": 1300, "height": 760})
            context.set_default_timeout(60_000)
            context.on("weberror", lambda error: problems.append(error.error))
            context.on("console", lambda message: message.type == "error" and problems.append(message.text))
            context.on("request", lambda request: server.url in request.url or problems.append(request.url))
            page = context.new_page()
            page.goto(server.url)
            yield page
            browser.close()
    finally:
        server.stop()
        thread.join()
    assert not problems


def get_pixel(page, seconds):
    """Return the pixel of a time, if the whole recording of 40 s is in view."""
    box = page.locator("#timeline").bounding_box()
    return box["x"] + 96 + (box["width"] - 120) * seconds / 40


def get_row_pixel(page, row):
    return page.locator("#timeline").bounding_box()["y"] + 17 + 22 * row


def wait_for_bars(page, **counts):
    for name, count in counts.items():
        trace = ["user", "accepted", "proposals", "segments"].index(name)
        page.wait_for_function(f"() => document.getElementById('plot').data?.[{trace}].x.length === {count}")


def test_labelling_workflow(page, read_rows, tmp_path):
    for name in (MARKUP, "fast"):
        page.get_by_label("New class").fill(name)
        page.keyboard.press("Enter")
    expect(page.locator("#classes .assign")).to_have_text([f"1 {MARKUP}", "2 fast"])
    expect(page.locator("#activity")).to_be_empty()
    wait_for_bars(page, segments=4)

    page.mouse.move(get_pixel(page, 0), 300)
    page.mouse.down()
    page.mouse.move(get_pixel(page, 9.5), 300, steps=3)
    page.mouse.up()
    page.keyboard.press("1")
    wait_for_bars(page, user=1)
    page.mouse.click(get_pixel(page, 15), get_row_pixel(page, 2))
    page.keyboard.press("2")
    wait_for_bars(page, user=2, proposals=4)
    bounds = [float(cell) for row in read_rows() for cell in row[1:3]]
    assert bounds == pytest.approx([0, 9.5, 10, 20], abs=0.2)
    expect(page.locator("#plot .annotation-text").nth(1)).to_have_text(MARKUP)
    expect(page.locator("#plot .bartext").first).to_have_text(MARKUP)
    assert not page.locator("img, b").count()

    page.mouse.click(get_pixel(page, 35), get_row_pixel(page, 1))
    page.keyboard.press("a")
    wait_for_bars(page, accepted=1)
    assert read_rows()[-1][1:] == ("30", "40", "fast", "proposal")
    page.keyboard.press("z")
    wait_for_bars(page, accepted=0)
    assert len(read_rows()) == 2

    second_tab = page.context.new_page()
    second_tab.goto(page.url)
    wait_for_bars(second_tab, user=2)
    second_tab.once("dialog", lambda dialog: dialog.accept("slow"))
    second_tab.locator(".rename").first.click()
    expect(page.locator("#classes .assign").first).to_have_text("1 slow")
    second_tab.close()

    page.keyboard.press("f")
    expect(page.locator("#notice")).to_contain_text("Similar case 1 of")
    page.keyboard.press("n")
    expect(page.locator("#notice")).to_contain_text("Suggestion 1 of")
    expect(page.locator("#selection")).to_be_visible()

    page.get_by_label("Recording").select_option("1")
    page.get_by_label("Spectrogram").select_option("0")
    expect(page.locator("#plot .hm image")).to_be_visible()
    for key in ["0", "Escape", *".1.2.1.2"]:
        page.keyboard.press(key)
    wait_for_bars(page, user=4)
    expect(page.locator("#score")).to_contain_text("leaving out each of 2 recordings")
    expect(page.locator("#map .point")).to_have_count(40)
    page.keyboard.press("s")
    expect(page.locator("#notice")).to_have_text("Suspect: none found.")
    expected_rows = read_rows()
    page.keyboard.press("1")
    expect(page.locator("#notice")).to_contain_text("Select an interval first")
    assert read_rows() == expected_rows

    point = page.locator("#map .point").first.bounding_box()
    page.mouse.click(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2, delay=100)
    page.wait_for_function("() => location.hash.startsWith('#0,') && !location.hash.endsWith(',0,40')")

    page.keyboard.press("0")
    page.wait_for_function("() => location.hash === '#0,0,40'")
    page.mouse.move(get_pixel(page, 20), 300)
    page.mouse.wheel(0, -300)
    page.wait_for_function("() => document.getElementById('plot').layout.xaxis.range[0] > 10")
    page.get_by_role("button", name="Save model").click()
    expect(page.locator("#notice")).to_contain_text("2 classes")
    assert (tmp_path / "model.tsc").exists()
