"""The axis order of arrays and of lists of frames that are passed to a model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.ndimage import gaussian_filter1d

from tschorus import Dataset, InputError
from tschorus.data.cases import as_cases
from tschorus.models.validation import TrainingInput


def describe_training_input(X):
    return TrainingInput.from_cases(X, as_cases(X))


def make_walks(*shape):
    return np.random.default_rng(0).normal(size=shape).cumsum(axis=2)


@pytest.mark.parametrize("shape", [(8, 1, 24), (8, 3, 100), (8, 9, 128), (8, 40, 300)])
@pytest.mark.parametrize("convert", [np.asarray, list])
def test_channels_last_cases_are_refused_and_the_remedies_work(shape, convert):
    X = convert(make_walks(*shape).swapaxes(1, 2))
    with pytest.raises(InputError, match=r"\(cases, time, channels\).*np\.swapaxes\(X, 1, 2\).*Dataset\(X\)"):
        describe_training_input(X)
    assert describe_training_input(np.swapaxes(X, 1, 2)).n_channels == shape[1]
    assert describe_training_input(Dataset(X)).n_channels == shape[2]


@pytest.mark.parametrize("shape", [(8, 2, 8), (8, 144, 62), (8, 200, 22), (8, 900, 40)])
def test_more_channels_than_steps_are_accepted(shape):
    assert describe_training_input(make_walks(*shape)).n_channels == shape[1]


def make_electrode_trials(step_count):
    """Return 28 electrodes in rows of 4, each correlated with its row, that are smoother along time."""
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(16, 7, step_count)).repeat(4, axis=1) + 0.4 * rng.normal(size=(16, 28, step_count))
    return gaussian_filter1d(sources, 2, axis=2)


@pytest.mark.parametrize("step_count", [25, 30, 50])
def test_near_square_cases_of_correlated_channels_are_refused_only_if_channels_last(step_count):
    X = make_electrode_trials(step_count)
    assert describe_training_input(X).n_channels == 28
    with pytest.raises(InputError, match=r"\(cases, time, channels\)"):
        describe_training_input(X.swapaxes(1, 2))


def test_spectrograms_that_are_smoother_along_frequency_are_accepted():
    envelope = np.cumsum(np.linspace(0, 1, 64) ** 3)
    X = envelope[:, None] + 0.1 * np.random.default_rng(0).normal(size=(16, 64, 30))
    assert describe_training_input(X).n_channels == 64


@pytest.mark.parametrize("library", [pd, pl])
def test_frames_have_a_row_per_timestep_and_are_matched_by_name(library):
    cases = [case[:, : 20 + index] for index, case in enumerate(make_walks(3, 2, 30))]
    frames = [library.DataFrame({"time": range(len(x)), "x": x, "y": y}) for x, y in cases]
    training_input = describe_training_input(frames)
    aligned = training_input.align_input([frame[["y", "x"]] for frame in frames])
    assert [aligned[index].tolist() for index in range(3)] == [case.tolist() for case in cases]
    with pytest.raises(InputError, match="no column 'y'"):
        training_input.align_input([frame[["x"]] for frame in frames])
    with pytest.raises(InputError, match="times are not sorted"):
        as_cases([frame[::-1] for frame in frames])


def test_frames_without_names_follow_their_shape():
    cases = make_walks(3, 2, 30)
    for frames in ([pd.DataFrame(case) for case in cases], [pd.DataFrame(case.T) for case in cases]):
        np.testing.assert_array_equal(as_cases(frames).source, cases)
