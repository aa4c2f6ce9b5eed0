"""The latency of `tschorus label` on ten hours of six channels at 100 Hz, cut into 50,000 windows.

    python benchmarks/labelling_page.py

The target is under 2 s from a new label to new proposals. If Chromium is on PATH, the page is timed too. CPU
seconds include the browser's.
"""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import psutil
from timing import get_peak_gigabytes, print_table

from tschorus.labelling.app.server import PageServer
from tschorus.labelling.app.source import read_source
from tschorus.labelling.app.workspace import Workspace

RATE = 100
SECONDS = 36_000
RUN_SECONDS = 60
CLASS_COUNT = 6
STEP = 72


def make_recording() -> pl.DataFrame:
    """Return noisy sinusoids whose class changes every minute."""
    rng = np.random.default_rng(0)
    seconds = np.arange(SECONDS * RATE + 200 - STEP) / RATE
    codes = seconds // RUN_SECONDS % CLASS_COUNT
    wave = (1 + codes / 2) * np.sin(2 * np.pi * (1 + codes) * seconds)
    channels = {name: (wave + rng.standard_normal(len(wave))).astype(np.float32) for name in "uvwxyz"}
    return pl.DataFrame({"time_s": seconds, **channels})


def get_cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def measure(name: str, function: Callable[[int], object], repeats: int = 5) -> list[str]:
    durations = []
    for index in range(repeats):
        started = np.array([time.perf_counter(), get_cpu_seconds()])
        function(index)
        durations.append([time.perf_counter(), get_cpu_seconds()] - started)
    (median, cpu_median), (maximum, cpu_maximum) = np.median(durations, axis=0), np.max(durations, axis=0)
    return [name, *(f"{value:.2f}" for value in (median, maximum, cpu_median, cpu_maximum))]


def measure_server(workspace: Workspace) -> list[list[str]]:
    def label_run(run: int) -> None:
        workspace.set_label(0, run * RUN_SECONDS, (run + 1) * RUN_SECONDS, f"class {run % CLASS_COUNT}")

    def label_and_wait(run: int) -> None:
        label_run(run)
        workspace.analysis.wait_until_idle()
        assert workspace.get_view(0, 0, SECONDS, 1200)["proposals"]

    for run in range(CLASS_COUNT):
        workspace.add_class(f"class {run}")
        label_run(run)
    workspace.analysis.wait_until_idle()
    rows = [measure("label to proposals, 11 minutes labelled", lambda index: label_and_wait(CLASS_COUNT + index))]
    for run in range(300):
        label_run(run)
    workspace.analysis.wait_until_idle()
    return [
        *rows,
        measure("label to proposals, 5 hours labelled", lambda index: label_and_wait(300 + index)),
        measure("view of 10 hours, with spectrogram", lambda _: workspace.get_view(0, 0, SECONDS, 1200, 0)),
        measure("view of 1 minute, with spectrogram", lambda _: workspace.get_view(0, 600, 660, 1200, 0)),
        measure("next suggestion", lambda _: workspace.suggest_cases()),
        measure("find similar", lambda _: workspace.find_similar(0, 30_000, 30_010)),
        measure("find suspects", lambda _: workspace.find_suspects(), 1),
    ]


def measure_page(workspace: Workspace, chromium: str) -> list[list[str]]:
    from playwright.sync_api import sync_playwright

    server = PageServer(workspace)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium).new_page()
            page.set_default_timeout(120_000)
            page.goto(server.url)
            page.wait_for_selector("#map .point")
            page.evaluate("document.getElementById('plot').addEventListener('drawn', (e) => (window.drawn = e.detail))")

            def press_and_wait(key: str, condition: str) -> None:
                page.evaluate("window.previous = window.drawn")
                page.keyboard.press(key)
                page.wait_for_function(f"() => window.drawn !== window.previous && {condition}")

            def label_and_wait(index: int) -> None:
                press_and_wait(str(index % 2 + 1), "window.drawn.view.fit_version > window.previous.view.fit_version")

            rows = [
                measure("page: zoom between 10 and 5 hours", lambda index: press_and_wait("+-"[index % 2], "true"), 6)
            ]
            page.mouse.click(850, 300)
            return [*rows, measure("page: class key to drawn proposals", label_and_wait)]
    finally:
        server.stop()
        thread.join()


def main() -> None:
    source = read_source(make_recording(), window="2s", step=STEP)
    print(f"{len(source.cases):,} windows")
    with (
        TemporaryDirectory() as directory,
        closing(Workspace(source, Path(directory, "labels.csv"), Path(directory, "model.tsc"))) as workspace,
    ):
        rows = [measure("background work at the start", lambda _: workspace.analysis.wait_until_idle(), 1)]
        rows += measure_server(workspace)
        if chromium := shutil.which("chromium"):
            rows += measure_page(workspace, chromium)
    print_table([["seconds", "median", "max", "CPU median", "CPU max"], *rows])
    print(f"peak memory: {get_peak_gigabytes():.1f} GB")


if __name__ == "__main__":
    main()
