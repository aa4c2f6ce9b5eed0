"""Measures how the default classifier scales with cases and channels. Each size runs in a separate process."""

import time
from concurrent.futures import ProcessPoolExecutor

from timing import get_peak_gigabytes, make_tones, print_table

from tschorus import Classifier

SIZES = [(1000, 1), (10_000, 1), (11_000, 1), (100_000, 1), (200, 10), (200, 100), (200, 1000)]
LENGTH, CLASSES, TEST_CASES = 128, 10, 2000


def measure_fit(n_cases: int, channels: int) -> list[str]:
    train, test = (
        make_tones(n_cases, channels, LENGTH, CLASSES),
        make_tones(min(n_cases, TEST_CASES), channels, LENGTH, CLASSES, 1),
    )
    started = time.perf_counter()
    model = Classifier().fit(*train)
    seconds, accuracy = time.perf_counter() - started, model.score(*test)
    cells = [f"{n_cases:,}", f"{channels:,}", f"{seconds:.1f}", f"{get_peak_gigabytes():.2f}", f"{accuracy:.1%}"]
    if channels == 1:
        return [*cells, ""]
    single_channel_accuracy = Classifier().fit(train[0][:, 0], train[1]).score(test[0][:, 0], test[1])
    return [*cells, f"{single_channel_accuracy:.1%}"]


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        print_table(
            [
                ["cases", "channels", "fit s", "peak GB", "accuracy", "informative channel only"],
                *pool.map(measure_fit, *zip(*SIZES, strict=True)),
            ]
        )
