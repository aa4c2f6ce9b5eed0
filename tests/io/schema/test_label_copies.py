import numpy as np
import polars as pl
import pytest

from tschorus import read
from tschorus.io.read import read_unlabelled

ROWS = np.arange(3000)
RNG = np.random.default_rng(3)
SIGNAL, JITTER = RNG.normal(size=(2, 3000))
WEAR = 5 + np.sin(ROWS / 170) + RNG.normal(size=3000).cumsum() / 40
REMAINING_LIFE = np.concatenate([np.arange(length, 0, -1) for length in (700, 1000, 1300)])
RUN_IDS = np.repeat([0, 1, 2], (700, 1000, 1300))
STEPPED_SPEED = 100.0 * (ROWS // 100 * 7 % 30)
CLASSES = np.repeat([1, 2, 3, 1, 3, 2, 1, 2, 3, 2], 300)


def is_channel(values, labels, name="aux", **options):
    frame = pl.DataFrame({"id": RUN_IDS, "x": SIGNAL, name: values, "label": labels})
    return name in read(frame, window=50, **options).channels


TARGET_COPIES = {
    "affine": (1.8 * WEAR + 32, WEAR),
    "decreasing": (1 / WEAR, WEAR),
    "logarithm": (np.log(WEAR).round(3), WEAR),
    "rounded copy": ((10 * WEAR).round(), WEAR),
    "rounded target": (100 * WEAR, WEAR.round(1)),
    "both rounded": ((37 * WEAR).round(), WEAR.round(2)),
    "float32": ((WEAR / 3).astype(np.float32), WEAR),
    "threshold": ((np.median(WEAR) < WEAR) * 1, WEAR),
    "sparse target": (3 * WEAR, np.where(ROWS % 50 == 49, WEAR, np.nan)),
    "clipped": (np.minimum(REMAINING_LIFE, 125), REMAINING_LIFE),
    "scaled per run": (REMAINING_LIFE / np.array([700, 1000, 1300])[RUN_IDS], REMAINING_LIFE),
}
CORRELATED_SIGNALS = {
    "noisy": (WEAR + 0.01 * JITTER, WEAR),
    "lagged": (np.roll(WEAR, 5), WEAR),
    "tachometer": (STEPPED_SPEED + JITTER, STEPPED_SPEED),
    "cumulative": (np.abs(JITTER).cumsum(), REMAINING_LIFE),
    "switch": (ROWS // 130 % 2, WEAR),
    "noisy threshold": ((np.median(WEAR) < WEAR + 0.1 * JITTER) * 1, WEAR),
}


@pytest.mark.parametrize("kind", TARGET_COPIES)
def test_target_copy_is_dropped(kind):
    assert not is_channel(*TARGET_COPIES[kind], target="last")
    assert is_channel(*TARGET_COPIES[kind], target="last", channels="x,aux")


@pytest.mark.parametrize("kind", CORRELATED_SIGNALS)
def test_correlated_signal_is_kept(kind):
    assert is_channel(*CORRELATED_SIGNALS[kind], target="last")


def test_copy_of_one_of_several_targets_is_dropped(write_file):
    path = write_file("a.csv", {"x": SIGNAL, "aux": 100 * WEAR, "load": JITTER, "wear": WEAR})
    assert read(path, label="load,wear", target="last", window=50).channels == ["x"]


TRIGGERS = {
    "held": 16 * CLASSES,
    "held with latency": np.roll(16 * CLASSES, 2),
    "coded pulses": CLASSES * (ROWS % 300 < 5),
    "coded pulses in empty cells": np.where(ROWS % 300 == 0, CLASSES, np.nan),
    "coded pulses per trial": 10 * CLASSES * (ROWS % 100 == 20),
    "coded pulses on an offset": 65280 + CLASSES * (ROWS % 300 < 5),
    "binary pulses": 5 * (ROWS % 300 < 10),
    "pulses for one class": (CLASSES == 2) * (ROWS % 300 < 10) * 1,
    "one class as 0/1": (CLASSES == 2) * 1,
}
SENSORS = {
    "door": (ROWS + 40) // 170 % 2,
    "lagging switch": np.roll(CLASSES == 2, 25) * 1,
    "pulses at a rate per class": (ROWS % (7 * CLASSES + 6) == 0) * 1,
    "sparse counts": np.random.default_rng(4).poisson(0.02 * CLASSES),
    "level per class": (10 * CLASSES + JITTER).round(),
    "duration per class": (ROWS % 300 < 50 * CLASSES) * 1,
}


@pytest.mark.parametrize("kind", TRIGGERS)
@pytest.mark.parametrize("labels", [CLASSES, np.array(["", "a", "b", "c"])[CLASSES]], ids=["numbers", "text"])
def test_trigger_is_dropped(kind, labels):
    assert not is_channel(TRIGGERS[kind], labels)


@pytest.mark.parametrize("kind", SENSORS)
def test_discrete_sensor_is_kept(kind):
    assert is_channel(SENSORS[kind], CLASSES)


@pytest.mark.parametrize("values", [0 * ROWS, (ROWS > 2500) * 1], ids=["constant", "varying"])
@pytest.mark.parametrize(
    ("name", "is_signal"),
    [
        *((name, False) for name in ("anomaly", "isFault", "attack_P1", "ATT_FLAG", "Ground truth", "outlier")),
        *((name, True) for name in ("valve", "door_open", "fault current", "y")),
    ],
)
def test_detector_drops_binary_label_columns_only(name, is_signal, values):
    assert (name.lower() in read_unlabelled(pl.DataFrame({"x": SIGNAL, name: values})).channels) == is_signal
