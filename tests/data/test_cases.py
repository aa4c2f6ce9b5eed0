import numpy as np
import pandas as pd
import polars as pl
import pytest

from tschorus import InputError, read
from tschorus.data.cases import as_cases, interpolate_missing_in_place
from tschorus.data.labels import encode_classes

VALUES = np.arange(24.0).reshape(3, 1, 8)


@pytest.mark.parametrize(
    "X",
    [
        VALUES[:, 0],
        VALUES.astype(np.uint8),
        VALUES.tolist(),
        list(VALUES),
        list(VALUES[:, 0]),
        pd.DataFrame(VALUES[:, 0]),
        pd.Series(list(VALUES[:, 0])),
        np.pad(VALUES, ((0, 0), (0, 0), (0, 3)), constant_values=np.nan),
        np.ma.masked_equal(np.pad(VALUES, ((0, 0), (0, 0), (0, 3)), constant_values=-1), -1),
    ],
)
def test_every_layout_gives_the_same_cases(X):
    np.testing.assert_array_equal(as_cases(X).read_series(np.arange(3)), VALUES[:, 0])


def test_padding_requires_nan_in_all_channels():
    X = np.ones((1, 2, 5))
    X[0, 0, 2:] = X[0, 1, 4:] = np.nan
    assert as_cases(X).lengths.tolist() == [4]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([np.ones(4), np.array([1, np.inf])], "Case 1 has an infinite value in channel 0 at step 1"),
        (np.array([[1, 2], [np.nan, np.nan]]), "Case 1 is empty"),
        ([np.ones((2, 4)), np.ones((2, 0))], "Case 1 is empty"),
        (np.ones((3, 2, 0)), "Case 0 is empty"),
        ([np.ones((2, 4)), np.ones((3, 9))], "Case 1 has 3 channel.*case 0 has 2"),
        ([np.ones((4, 2)), np.ones((5, 2))], "swapped"),
        (np.ones(5), "Reshape"),
        ([], "no cases"),
        ([["a", "b"]], "Case 0 is not"),
        ("file.csv", "tschorus.read"),
        (np.ones((2, 20_000, 3)), "over the limit"),
    ],
)
def test_invalid_series_raise_located_errors(X, message):
    with pytest.raises(InputError, match=message):
        as_cases(X)


def test_missing_values_are_interpolated_and_empty_rows_become_zeros():
    series = np.array([[np.nan, 1, np.nan, 3, np.nan], [np.nan] * 5])
    interpolate_missing_in_place(series)
    assert series.tolist() == [[1, 1, 2, 3, 3], [0] * 5]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None, "b"], "Case 1 has no label"),
        (["a", "b", np.nan], "Case 2 has no label"),
        (pd.array(["a", pd.NA, "b"], dtype="string"), "Case 1 has no label"),
        (["a", "a", "a"], "only one class"),
        (["a", "b"], "3 cases"),
    ],
)
def test_invalid_labels_raise_located_errors(y, message):
    with pytest.raises(InputError, match=message):
        encode_classes(y, 3)


@pytest.mark.parametrize("dtype", [">i4", ">f8", ">U3", np.dtypes.StringDType()])
def test_label_dtypes_are_converted_to_native(dtype):
    classes, codes = encode_classes(np.array([7, 3, 7]).astype(dtype), 3)
    assert (classes.astype(float).tolist(), codes.tolist()) == ([3, 7], [1, 0, 1])
    assert classes.dtype.isnative
    assert classes.dtype.kind in "ifU"


SERIES = np.random.default_rng(0).normal(size=(6, 2, 12))
LABELS = list("ababab")
DATES = np.datetime64("2024-01-01", "us") + np.arange(12) * np.timedelta64(1, "s")


def build_nested_columns(convert, **extra_series):
    extra = {name: [convert(values)] * len(SERIES) for name, values in extra_series.items()}
    return {**extra, "x": list(map(convert, SERIES[:, 0])), "y": list(map(convert, SERIES[:, 1]))}


NESTED_FRAMES = {
    "pandas arrays": pd.DataFrame(build_nested_columns(np.asarray), index=[5, 3, 1, 0, 2, 4]),
    "pandas lists": pd.DataFrame(build_nested_columns(np.ndarray.tolist)),
    "pandas series": pd.DataFrame(build_nested_columns(pd.Series)),
    "pandas scalars": pd.DataFrame(build_nested_columns(np.asarray)).assign(label=LABELS, age=40),
    "pandas times": pd.DataFrame(build_nested_columns(np.asarray, time=np.arange(12.0))),
    "polars lists": pl.DataFrame(build_nested_columns(np.ndarray.tolist)).with_columns(label=pl.Series(LABELS)),
    "polars arrays": pl.DataFrame({"x": SERIES[:, 0], "y": SERIES[:, 1]}),
    "polars dates": pl.DataFrame(build_nested_columns(np.ndarray.tolist, timestamp=DATES)),
    "polars times": pl.DataFrame(build_nested_columns(np.ndarray.tolist, time_s=np.arange(12.0))),
    "polars matrices": pl.DataFrame({"signal": SERIES.tolist()}),
    "polars structs": pl.DataFrame(build_nested_columns(np.ndarray.tolist)).select(acc=pl.struct("x", "y")),
}


@pytest.mark.parametrize("kind", NESTED_FRAMES)
def test_nested_frame_gives_the_same_cases_as_read(kind):
    cases = as_cases(NESTED_FRAMES[kind])
    np.testing.assert_array_equal(cases.source, SERIES)
    np.testing.assert_allclose(cases.source, read(NESTED_FRAMES[kind]).X, rtol=1e-6)


@pytest.mark.parametrize("library", [pd, pl])
def test_short_and_missing_nested_cells_are_padded(library):
    cases = as_cases(library.DataFrame({"x": [None, [1.0, None, 3.0]], "y": [[4.0], [5.0, 6.0]]}))
    assert cases.channel_names == ["x", "y"]
    np.testing.assert_array_equal(cases[0], [[np.nan], [4]])
    np.testing.assert_array_equal(cases[1], [[1, np.nan, 3], [5, 6, np.nan]])


def test_nested_label_column_is_not_a_channel():
    assert as_cases(pl.DataFrame({"x": [[1.0, 2.0]], "Label": [[0, 0]]})).channel_names == ["x"]


def test_unsorted_nested_times_are_rejected():
    frame = pl.DataFrame({"time": [[0, 1, 2], [0, 2, 1]], "x": [[1.0, 5.0, 2.0]] * 2})
    with pytest.raises(InputError, match=r"Case 1, column 'time'.*tschorus.read"):
        as_cases(frame)
