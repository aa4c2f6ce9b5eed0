"""EDF annotations, MATLAB axis order, WAV headers, Parquet errors and typed columns."""

import struct
from itertools import permutations

import edfio
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.io import savemat, wavfile

from tschorus import InputError, read


def write_edf(path, annotations):
    signal = edfio.EdfSignal(np.random.default_rng(0).normal(size=400), 50, label="Cz")
    edfio.Edf([signal], annotations=[edfio.EdfAnnotation(*fields) for fields in annotations]).write(path)
    return path


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([(0, 2, "a"), (2, 6, "b"), (0, 8, "night")], "aabbbbbb"),
        ([(0, 8, "a"), (0, 3, "b"), (1, 1, "c")], "bcbaaaaa"),
        ([(0, 8, "Recording"), (1, 2, "a"), (5, 1, "b")], "aab"),
        ([(0, 4, "a"), (2, 0, "click"), (3, None, "blink"), (4, 1e9, "b")], "aaaabbbb"),
        ([(0, 3, "a"), (2, 3, "a"), (5, 3, "b")], "aaaaabbb"),
    ],
)
def test_most_specific_edf_annotation_is_the_label(tmp_path, annotations, expected):
    data = read(write_edf(tmp_path / "a.edf", annotations), label="annotation", window="1s")
    assert "".join(data.y) == expected


@pytest.mark.parametrize("second", [(3, 5, "b"), (0, 5, "b")])
def test_conflicting_edf_annotations_are_refused_if_they_are_the_labels(tmp_path, second):
    path = write_edf(tmp_path / "night.edf", [(0, 5, "a"), second])
    with pytest.raises(InputError, match=r"'a' \(0 to 5 s\) and 'b'.*`labels`"):
        read(path, label="annotation", window="1s")
    assert read(path, label="file").y.tolist() == ["night"]


TRIALS = np.random.default_rng(0).normal(size=(12, 3, 40))
TRIAL_LABELS = np.arange(12) % 2


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(
    "variables",
    [
        {"y": TRIAL_LABELS},
        {"labels": TRIAL_LABELS, "time": np.arange(40) / 10},
        {"trials": 12},
        {"label": np.array(["Fz", "Cz", "Pz"], dtype=object), "times": np.arange(40) / 10},
    ],
)
def test_matlab_axes_follow_the_other_variables(tmp_path, order, variables):
    savemat(tmp_path / "a.mat", {"EEG": {"data": TRIALS.transpose(order), **variables}})
    data = read(tmp_path / "a.mat")
    np.testing.assert_array_equal(data.X, TRIALS)
    if variables.keys() & {"y", "labels"}:
        np.testing.assert_array_equal(data.y, TRIAL_LABELS)


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("name", ["data", "X"])
def test_matlab_array_without_evidence_has_cases_first_or_is_refused(tmp_path, order, name):
    trials = TRIALS.cumsum(axis=2)
    savemat(tmp_path / "a.mat", {name: trials.transpose(order)})
    if order == (0, 1, 2):
        np.testing.assert_array_equal(read(tmp_path / "a.mat").X, trials)
    else:
        with pytest.raises(InputError, match=r"which axis.*`axes`"):
            read(tmp_path / "a.mat")


def test_matlab_trials_of_one_channel_are_not_channels(tmp_path):
    savemat(tmp_path / "a.mat", {"data": TRIALS[:, :1].transpose(1, 2, 0), "trials": 12})
    np.testing.assert_array_equal(read(tmp_path / "a.mat").X, TRIALS[:, :1])


@pytest.mark.parametrize("placeholder", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_placeholder_lengths_are_repaired(tmp_path, placeholder):
    path = tmp_path / "a.wav"
    wavfile.write(path, 8000, np.arange(200, dtype=np.int16).reshape(100, 2))
    content = path.read_bytes()
    expected = read(path).X
    unknown = struct.pack("<I", placeholder)
    path.write_bytes(content[:4] + unknown + content[8:40] + unknown + content[44:])
    np.testing.assert_array_equal(read(path).X, expected)
    for corrupt_content in (content[:-50], content[:22] + b"\0\0" + content[24:]):  # truncated, and zero channels
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match="truncated"):
            read(path)


def test_library_panic_becomes_input_error(tmp_path, monkeypatch):
    def panic(*arguments, **options):
        raise pl.exceptions.PanicException("index out of bounds")

    pl.DataFrame({"x": [1.0, 2.0]}).write_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(pl.LazyFrame, "collect_batches", panic)
    with pytest.raises(InputError, match=r"a\.parquet is not a readable Parquet file"):
        read(tmp_path)


def test_binary_struct_and_period_columns():
    frame = pl.DataFrame({"blob": [b"\xff", b"\0"] * 3, "acc": [{"x": 1.0, "y": 2.0}] * 6, "label": [b"up"] * 6})
    data = read(frame)
    assert (data.channels, data.y.tolist()) == (["acc.x", "acc.y"], ["up"])
    daily = pd.DataFrame({"x": [1.0, 5.0, 2.0]}, pd.period_range("2024-01-01", periods=3, freq="D"))
    assert read(daily).starts[0] == np.datetime64("2024-01-01")
