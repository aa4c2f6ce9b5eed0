"""Take docs/images/labelling-page.png with headless Chromium. Run it from the repository's root."""

import shutil
import threading
from contextlib import chdir, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

from tschorus.labelling.app.server import PageServer
from tschorus.labelling.app.source import read_source
from tschorus.labelling.app.workspace import Workspace


def prepare_labels(workspace: Workspace) -> None:
    """Keep the example's labels of two subjects and of the start of a third, and accept some proposals."""
    for recording in range(12):
        if recording not in (2, 3, 4, 5):
            workspace.set_label(recording, 14 if recording == 0 else 0, 1000, None)
    workspace.analysis.wait_until_idle()
    workspace.accept_proposals(0, 14, 28, workspace.analysis.versioned_fit[0])


def take_screenshot(url: str, path: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.goto(url)
        page.wait_for_selector("#map .point")
        page.get_by_label("Spectrogram").select_option("0")
        page.wait_for_selector("#plot .hm image")
        page.locator("#timeline").click(position={"x": 680, "y": 39})
        page.screenshot(path=path)


if __name__ == "__main__":
    source = read_source("examples/activities", label="activity", group="folder")
    image_path = Path("docs/images/labelling-page.png").resolve()
    with (
        TemporaryDirectory() as directory,
        chdir(directory),
        closing(Workspace(source, Path("labels.csv"), Path("labels.tsc"))) as workspace,
    ):
        prepare_labels(workspace)
        server = PageServer(workspace)
        threading.Thread(target=server.run, daemon=True).start()
        take_screenshot(server.url, image_path)
        server.stop()
