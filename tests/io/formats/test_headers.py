"""Header rows are classified by one method, whichever device wrote them."""

import random
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tschorus import InputError, read
from tschorus.data.settings import ReadSettings
from tschorus.io.formats.delimited import parse_text_table

VALUES = np.random.default_rng(0).normal(size=(2, 40)).round(3)
START = datetime(2023, 7, 20, 6)
DATES = [START + timedelta(seconds=2 * row) for row in range(40)]


def format_rows(*leading_columns, separator=",", end=""):
    rows = zip(*leading_columns, *VALUES, strict=True)
    return "".join(separator.join(map(str, row)) + end + "\n" for row in rows)


FRAMES = [row // 2 + 1 for row in range(40)], [row % 2 for row in range(40)]
# The text, and its expected channels and rate.
LAYOUTS = {
    "names, units and aggregations": (
        '"TOA5","mast","CR300","77"\n"TIMESTAMP","RECORD","WS","Tsoil"\n"TS","RN","meters/second","Deg C"\n'
        '"","","Smp","Min"\n' + format_rows(DATES, range(500, 540)),
        ["ws", "tsoil"],
        0.5,
    ),
    "unknown units": ("Time,wind,rain\nlocal,knots,inches\n" + format_rows(DATES), ["wind", "rain"], 0.5),
    "numeric metadata": ("Serial,8812,2\nTime,a,b\n" + format_rows(DATES), ["a", "b"], 0.5),
    "title as wide as the table": ("Subject,Ann,Trial\ntime,a,b\n" + format_rows(DATES), ["a", "b"], 0.5),
    "frames and markers": (
        "Trajectories,,,\n200,,,\n,,Ann:TOE,Ann:HEEL\nFrame,Sub Frame,Z,Z\n,,mm,mm\n" + format_rows(*FRAMES),
        ["toe z", "heel z"],
        200,
    ),
    "repeated attribute": ("left,right\nforce,force\n" + format_rows(), ["left", "right"], None),
    "time unit in the units row": ("Zeit,a,b\nms,V,V\n" + format_rows(range(0, 200, 5)), ["a", "b"], 200),
    "repeated unit": ("u,w\nm/s,m/s\n" + format_rows(), ["u", "w"], None),
    "title above names with units": ("Run,seven\nu (m/s),w (m/s)\n" + format_rows(), ["u (m/s)", "w (m/s)"], None),
    "data types": ("left,right\nfloat32,float32\n" + format_rows(), ["left", "right"], None),
    "rate in kHz": ("Sampling Rate [kHz]:,2.5\na,b\n" + format_rows(), ["a", "b"], 2500),
    "interval": ("# sample interval = 20 ms\n# filter at 5 Hz\na,b\n" + format_rows(), ["a", "b"], 50),
    "frequency in a title": ("Motor at 50 Hz\na,b\n" + format_rows(), ["a", "b"], None),
    "row count": ("40\na,b\n" + format_rows(), ["a", "b"], None),
    "contradictory rates": ("Acc sample rate: 100\nBaro sample rate: 5\na,b\n" + format_rows(), ["a", "b"], None),
    "generated preamble": (
        "--- Logger v6 at 80 Hz ---\nSerial: 1\nStart Time 09:06:00\nEpoch Period (hh:mm:ss) 00:00:00\n---\na,b\n"
        + format_rows(),
        ["a", "b"],
        80,
    ),
    "rate per column": ("a,b\n250 Hz,250 Hz\n0.004 s,0.004 s\n" + format_rows(), ["a", "b"], 250),
    "comment mark": ("# a b\n" + format_rows(separator=" "), ["a", "b"], None),
    "names in JSON": (
        '# {"column": ["n", "io", "A1", "A2"], "label": ["A1", "A2"], "sampling rate": 100}\n'
        + format_rows([0] * 40, [1] * 40, separator="\t", end="\t"),
        ["a1", "a2"],
        100,
    ),
    "long preamble": (
        "".join(f"key {line}:,{line}\n" for line in range(300)) + "a,b\n" + format_rows(),
        ["a", "b"],
        None,
    ),
    "numbered names": ("x-axis,1,2\nsecond,Volt,Volt\n" + format_rows(np.arange(40) / 8), ["1", "2"], 8),
    "clock name in the upper level": ("Time,Toe,\n,X1,Y1\n" + format_rows(np.arange(40) / 8), ["x1", "y1"], 8),
    "clock name on its own row": (",a,b\nDate,,\n" + format_rows(DATES), ["a", "b"], 0.5),
    "numeric upper level": (
        "Name,toe,heel\nID,1,2\nTime (s),X,X\n" + format_rows(np.arange(40) / 8),
        ["toe x", "heel x"],
        8,
    ),
    "repeated header and comment": (
        "time,a,b\n" + format_rows(DATES).replace("\n", "\n# resumed\ntime,a,b\n", 1),
        ["a", "b"],
        0.5,
    ),
    "dashes as units": ("time,a,b\n,-,-\n" + format_rows(DATES), ["a", "b"], 0.5),
    "wide empty row": ("a,b\n" + format_rows() + ",,,,,\n", ["a", "b"], None),
    "footer": ("Run 7\na,b\n" + format_rows() + "\nSummary\nmean,0.1\n", ["a", "b"], None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_header_rows_are_classified(write_file, layout):
    text, channels, rate = LAYOUTS[layout]
    data = read(write_file("a.csv", text))
    assert (data.channels, data.rate, data.X.tolist()) == (channels, rate, [VALUES.tolist()])


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(["Site 4", "Operator:,Kim", "12", "a,b,c", "# note", "Gain,2,2", ",,"]), max_size=4),
    st.lists(st.sampled_from(["UTC,mV,kPa", ",Avg,Max", "string,double,double"]), max_size=3, unique=True),
)
def test_metadata_and_attribute_rows_do_not_change_the_table(metadata_rows, attribute_rows):
    text = "\n".join([*metadata_rows, "timestamp,load,head", *attribute_rows, format_rows(DATES)])
    table = parse_text_table(text.encode(), "a.csv", ReadSettings())
    assert (table.names, len(table.sample)) == (["timestamp", "load", "head"], 40)
    assert table.metadata.units.get("head") == ("kPa" if "UTC,mV,kPa" in attribute_rows else None)


def test_header_row_selects_the_names(write_file):
    path = write_file("a.csv", "left,right\nfront axle,rear axle\n" + format_rows())
    assert any("line 2" in note and "`header_row`" in note for note in read(path).notes)
    for header_row, channels in ((1, ["left", "right"]), (0, ["column_1", "column_2"])):
        data = read(path, header_row=header_row)
        assert (data.channels, data.X.tolist()) == (channels, [VALUES.tolist()])
    assert read(write_file("b.csv", "450,780\n" + format_rows()), header_row=1).channels == ["450", "780"]
    with pytest.raises(InputError, match=r"a.csv, line 99.*`header_row`"):
        read(path, header_row=99)


def test_declared_start_time_is_used(write_file):
    data = read(write_file("a.csv", "Start time: 2023-07-20 06:00:00.5\nfs = 10\na,b\n" + format_rows()), window=10)
    assert data.starts[1] == np.datetime64("2023-07-20T06:00:01.5")


def test_sections_are_joined(write_file):
    slow = "".join(f"{frame},0,{frame % 3}.5\n" for frame in range(1, 21))
    text = (
        "Devices\n200\nFrame,Sub Frame,a,b\n" + format_rows(*FRAMES) + "\nTrajectories\n100\nFrame,Sub Frame,z\n" + slow
    )
    data = read(write_file("a.csv", text))
    assert (data.channels, data.rate) == (["a", "b", "z"], 200)
    np.testing.assert_allclose(data.X[0, 2, :6:2], [1.5, 2.5, 0.5], atol=0.02)  # frames are coarser than rows


def test_missing_values_advice_works(write_file):
    path = write_file("a.csv", "a,b\nERR,ERR\n1.5,-9999.0\n" + format_rows() + "ERR,2\n")
    with pytest.raises(InputError, match=r"a.csv, line \d+, column 'a'.*`missing_values='ERR'`"):
        read(path)
    data = read(path, missing_values="ERR,-9999")
    assert (data.channels, np.isnan(data.X[0]).sum(axis=1).tolist()) == (["a", "b"], [2, 2])
    assert np.isnan(read(write_file("b.csv", "Missing value: -999\na,b\n-999,1\n" + format_rows())).X[0, 0, 0])


def test_file_truncated_after_a_quotation_mark_is_refused(write_file):
    with pytest.raises(InputError, match=r"a.csv, line 42"):
        read(write_file("a.csv", "a,b\n" + format_rows() + '1.5,"'))


def mutate_text(text, rng):
    """Return `text` with a few characters inserted, deleted or repeated."""
    for _ in range(rng.randint(1, 3)):
        start = int(len(text) * rng.random() ** 3)
        end = start + rng.choice([0, 1, 1, 8, 60, len(text)])
        insertion = rng.choice(["", "\n", "\n\n", ",", '"', "0", "9" * 25, "-", " ", "#", "e999", text[start:end] * 2])
        text = text[:start] + insertion + text[end:]
    return text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mutated_file_is_read_or_raises_input_error(write_file, layout):
    rng = random.Random(layout)
    for _ in range(3):
        try:
            outcome = read(write_file("a.csv", mutate_text(LAYOUTS[layout][0], rng))).X[0].size
        except InputError as error:
            outcome = "a.csv" in str(error)
        assert outcome
