"""Round-trip tests: a recording written in any supported layout reads back unchanged."""

import bz2
import gzip
import lzma
import zipfile

import edfio
import h5py
import nptdms
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from tschorus import InputError, read
from tschorus.io.read import read_like

START = 1_650_000_000  # 2022-04-15 05:20:00 UTC


def format_lines(*columns, separator=",", end=""):
    return "".join(separator.join(map(str, row)) + end + "\n" for row in zip(*columns, strict=True))


def make_times(values, rate):
    return np.arange(values.shape[1]) / rate


def format_plain(values, rate):
    return "time_s,a,b,c\n" + format_lines(make_times(values, rate), *values)


def format_sensor_logger(values, rate):
    elapsed = make_times(values, rate)
    return "time,seconds_elapsed,z,y,x\n" + format_lines(START * 10**9 + (elapsed * 1e9).astype(int), elapsed, *values)


def format_phyphox(values, rate, separator=",", decimal="."):
    header = separator.join(['"Time (s)"', *(f'"Gyroscope {axis} (rad/s)"' for axis in "xyz")])
    cells = [
        [f"{value:.9E}".replace(".", decimal) for value in column] for column in (make_times(values, rate), *values)
    ]
    return header + "\n" + format_lines(*cells, separator=separator)


def format_metawear(values, rate):
    epoch = START * 1000 + (1000 * make_times(values, rate)).round().astype(int)
    local = [str(timestamp).replace(":", ".") for timestamp in epoch.astype("datetime64[ms]")]
    header = "epoc (ms),timestamp (-0700),elapsed (s),x-axis (g),y-axis (g),z-axis (g)\n"
    return header + format_lines(epoch, local, make_times(values, rate), *values)


def format_xsens_dot(values, rate):
    ticks = (2**32 - 200_000 + (1e6 * make_times(values, rate)).round().astype(int)) % 2**32
    preamble = f"sep=,\nDeviceTag:,7\nOutputRate:,{rate}Hz\nStartTime: ,2022-04-15_05:20:00_250 CEST\n© Maker\n\n"
    header = "PacketCounter,SampleTimeFine,Acc_X,Acc_Y,Acc_Z,Status\n"
    return preamble + header + format_lines(range(len(ticks)), ticks, *values, ticks * 0)


def format_empatica(values, rate):
    return format_lines(*[[f"{START:.6f}", f"{rate:.6f}"]] * 3, separator=", ") + format_lines(*values)


def format_openbci(values, rate):
    rows = np.arange(values.shape[1])
    arrivals = START + rows // 12 * 12 / rate
    preamble = f"%OpenBCI Raw EXG Data\n%Number of channels = 3\n%Sample Rate = {rate} Hz\n"
    header = "Sample Index, EXG Channel 0, EXG Channel 1, EXG Channel 2, Other, Other, Timestamp, Marker Channel\n"
    return (
        preamble
        + header
        + format_lines(rows % 256 * 1.0, *values, rows * 0, rows * 0, arrivals, rows // 20, separator=", ")
    )


def format_old_openbci(values, rate):
    rows = np.arange(values.shape[1])
    preamble = f"%OpenBCI Raw EEG Data\n%\n%Sample Rate = {rate}.0 Hz\n%First Column = SampleIndex\n"
    return preamble + format_lines((rows + 250) % 256, *values, separator=", ")


def format_labview(values, rate, x_columns="One", separator="\t", decimal=".", segments=1):
    def format_segment(rows):
        times = make_times(values, rate)[rows] if x_columns != "No" else [""] * len(rows)
        columns = [times, *values[:, rows]]
        names = ["X_Value", "p", "q", "r"]
        if x_columns == "Multi":
            columns = [column for channel in values[:, rows] for column in (times, channel)]
            names = [name for channel in "pqr" for name in ("X_Value", channel)]
        preamble = (
            f"\t\nChannels\t3\nDate\t2022/04/15\nTime\t05:20:00.25\nDelta_X\t{1 / rate:.6E}\t\n***End_of_Header***\t\n"
        )
        return (
            preamble
            + "\t".join([*names, "Comment\n"])
            + format_lines(*columns, separator="\t").replace("\n", "\tfirst row\n", 1)
        )

    text = "LabVIEW Measurement\t\nWriter_Version\t2\nDate\t2022/04/14\nTime\t01:00:00\n***End_of_Header***\t\n"
    text += "".join(map(format_segment, np.array_split(np.arange(values.shape[1]), segments)))
    return text.replace(".", decimal).replace("\t", separator).replace("\n", "\r\n")


def format_tektronix(values, rate):
    preamble = f"Model,MSO00\nFirmware Version,1.0\n\nSample Interval,{1 / rate:e},,\nRecord Length,9,,\nLabel,,,\n"
    return (
        preamble
        + "TIME,CH1,CH2,CH3\n"
        + format_lines([f"{time:.1e}" for time in make_times(values, rate) - 1], *values)
    )


def format_variable_and_value(values, rate, name="variable"):
    times = np.repeat(make_times(values, rate), 3)
    return f"time_s,{name},value\n" + format_lines(times, np.tile(list("abc"), values.shape[1]), values.T.ravel())


TEXT_LAYOUTS = {
    "plain": format_plain,
    "repeated names": lambda *recording: format_plain(*recording).replace("a,b,c", "v,v,v"),
    "line break in a name": lambda *recording: format_plain(*recording).replace("a,b", '"a\n(in g)","b\r\nof two"'),
    "empty labels": lambda *recording: format_plain(*recording).replace("\n", ",\n").replace("c,", "c,label"),
    "aligned": lambda *recording: " " + format_plain(*recording).replace(",", "   ").replace("\n", "  \n "),
    "terminated": lambda *recording: format_plain(*recording).replace("\n", ";\n"),
    "variable and value": format_variable_and_value,
    "variable under any name": lambda *recording: format_variable_and_value(*recording, "what"),
    "Sensor Logger": format_sensor_logger,
    "phyphox": format_phyphox,
    "phyphox with tabs and commas": lambda *recording: format_phyphox(*recording, "\t", ","),
    "phyphox with semicolons": lambda *recording: format_phyphox(*recording, ";", ","),
    "MetaWear": format_metawear,
    "Xsens DOT": format_xsens_dot,
    "Empatica": format_empatica,
    "OpenBCI": format_openbci,
    "old OpenBCI": format_old_openbci,
    "LabVIEW": format_labview,
    "LabVIEW with commas": lambda *recording: format_labview(*recording, separator=","),
    "LabVIEW with no times": lambda *recording: format_labview(*recording, "No", decimal=","),
    "LabVIEW with a time a channel": lambda *recording: format_labview(*recording, "Multi"),
    "LabVIEW in segments": lambda *recording: format_labview(*recording, segments=3),
    "Tektronix": format_tektronix,
}


def write_excel(path, sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)


def write_titled_excel(path, values, rate):
    table = [["A title"], [], ["Time (s)", "a", "b", "c"], *zip(make_times(values, rate), *values, strict=True)]
    write_excel(path, {"About": [["Made by", "us"]], "Data": table})


def write_matlab_73(path, values, rate):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["signals"] = values
        file["Fs"] = [[rate]]
    path.write_bytes(b"MATLAB 7.3" + path.read_bytes()[10:])


def write_edf(path, values, rate):
    signal, file = (edfio.BdfSignal, edfio.Bdf) if path.suffix == ".bdf" else (edfio.EdfSignal, edfio.Edf)
    signals = [signal(row, rate, label=name, physical_range=(-9, 9)) for name, row in zip("abc", values, strict=True)]
    file(signals).write(path)


def write_tdms(path, values, rate):
    channels = zip("abc", values, strict=True)
    with nptdms.TdmsWriter(path) as file:
        file.write_segment([nptdms.ChannelObject("Run", *channel, {"wf_increment": 1 / rate}) for channel in channels])


def write_zip(path, values, rate):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("take/signal.csv", format_plain(values, rate))
        archive.writestr("__MACOSX/take/._signal.csv", b"\0\5")


def write_list_parquet(path, values, rate):
    columns = zip(["time_s", *"abc"], [make_times(values, rate), *values], strict=True)
    pl.DataFrame({name: [cells.tolist()] for name, cells in columns}).write_parquet(path)


BINARY_LAYOUTS = {
    "a.csv.gz": lambda path, *recording: path.write_bytes(gzip.compress(format_plain(*recording).encode())),
    "a.csv.bz2": lambda path, *recording: path.write_bytes(bz2.compress(format_plain(*recording).encode())),
    "a.csv.xz": lambda path, *recording: path.write_bytes(lzma.compress(format_empatica(*recording).encode())),
    "a.zip": write_zip,
    "a.xlsx": write_titled_excel,
    "matrix.mat": lambda path, values, rate: savemat(path, {"data": values.T, "fs": rate}),
    "struct.mat": lambda path, values, rate: savemat(
        path, {"s": {"SampleRate": rate, **dict(zip("abc", values, strict=True))}}
    ),
    "hdf5.mat": write_matlab_73,
    "a.edf": write_edf,
    "a.bdf": write_edf,
    "a.tdms": write_tdms,
    "lists.parquet": write_list_parquet,
}


def write_layout(directory, layout, values, rate):
    if layout in BINARY_LAYOUTS:
        BINARY_LAYOUTS[layout](directory / layout, values, rate)
        return directory / layout
    (directory / "a.csv").write_bytes(TEXT_LAYOUTS[layout](values, rate).encode())
    return directory / "a.csv"


@pytest.mark.parametrize("layout", [*TEXT_LAYOUTS, *BINARY_LAYOUTS])
@settings(max_examples=4)
@given(
    seed=st.integers(0, 999),
    rate=st.sampled_from([20, 125, 250]),
    duration=st.integers(1, 3),
    as_single_file=st.booleans(),
)
def test_recording_round_trips_in_each_layout(tmp_path_factory, layout, seed, rate, duration, as_single_file):
    values = np.random.default_rng(seed).normal(size=(3, rate * duration)).round(3)
    path = write_layout(tmp_path_factory.mktemp("layout"), layout, values, rate)
    data = read(path if as_single_file else path.parent)
    assert data.rate == pytest.approx(rate, rel=1e-3)
    np.testing.assert_allclose(data.X, [values], atol=3e-4)


@pytest.mark.parametrize("layout", [*TEXT_LAYOUTS, *BINARY_LAYOUTS])
@pytest.mark.filterwarnings("ignore")
def test_truncated_file_is_read_or_raises_input_error(tmp_path, make_noise, layout):
    rng = np.random.default_rng(0)
    path = write_layout(tmp_path, layout, make_noise(3, 20), 20)
    content = path.read_bytes()
    messages = []
    for size in (0, 3, *rng.integers(len(content), size=4)):
        path.write_bytes(content[:size])
        try:
            read(path)
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(path.name in message for message in messages)


@pytest.mark.parametrize(
    ("layout", "start"),
    [
        ("Empatica", START),
        ("OpenBCI", START),
        *(
            (name, np.datetime64("2022-04-15T05:20:00.25"))
            for name in ("Xsens DOT", "LabVIEW", "LabVIEW with no times")
        ),
    ],
)
def test_start_time_is_read_from_header(tmp_path, make_noise, layout, start):
    assert read(write_layout(tmp_path, layout, make_noise(3, 40), 20)).starts[0] == start


def test_empatica_session_is_one_recording(tmp_path, write_file, make_noise):
    write_file("s1/ACC.csv", format_empatica(make_noise(3, 32 * 40), 32))
    for name, rate, delay in (("BVP", 64, 0), ("EDA", 4, 0), ("HR", 1, 10)):
        write_file(
            f"s1/{name}.csv",
            format_lines([f"{START + delay}.000000", f"{rate}.000000", *make_noise(rate * (40 - delay))]),
        )
    write_file("s1/IBI.csv", f"{START}.000000, IBI\n" + format_lines([1.5, 2.25, 3.0], [0.75, 0.75, 0.75]))
    write_file("s1/tags.csv", format_lines([f"{START + 3}.51", f"{START + 9}.02"]))
    write_file("s1/info.txt", "What each file holds.\n")
    data = read(tmp_path, window="5s")
    assert data.channels == ["acc.x", "acc.y", "acc.z", "bvp.value", "eda.value", "hr.value"]
    assert (data.rate, data.starts[0], len(data)) == (64, START, 8)
    assert np.isnan(data.X[0][-1]).all()
    assert not np.isnan(data.X[3]).any()


def test_zipped_phyphox_export_keeps_pauses(tmp_path, make_noise):
    with zipfile.ZipFile(tmp_path / "walk_1.zip", "w") as archive:
        archive.writestr("Linear Acceleration.csv", format_phyphox(make_noise(3, 200), 50))
        archive.writestr("Drehrate.csv", format_phyphox(make_noise(3, 400), 100))
        archive.writestr("meta/device.csv", '"property","value"\n"version",1.1\n"build",10\n"rate",50\n')
        archive.writestr("meta/time.csv", '"event","experiment time"\n"START",0E0\n"PAUSE",1.505E0\n"START",1.505E0\n')
    data = read(tmp_path, label="folder", window="1s")
    assert {name.partition(".")[0] for name in data.channels} == {"drehrate", "linear acceleration"}
    assert (data.y[0], data.starts.tolist()) == ("walk_1", pytest.approx([0, 1.52, 2.52]))


def test_sensor_logger_directory_is_one_recording(tmp_path, write_file, make_noise):
    for name in ("Accelerometer", "AccelerometerUncalibrated", "WristMotion"):
        write_file(f"take/{name}.csv", format_sensor_logger(make_noise(3, 100), 50))
    write_file("take/Battery.csv", f"time,seconds_elapsed,batteryLevel\n{START}000000000,0,0.8\n")
    write_file("take/Location.csv", "")
    write_file("take/Annotation.csv", "time,seconds_elapsed,text\n")
    assert read(tmp_path, exclude="*uncalibrated*").channels[::3] == ["accelerometer.z", "wristmotion.z"]


def test_tektronix_channel_files_are_joined(tmp_path, write_file, make_noise):
    values = make_noise(2, 30)
    setting_cells = ["Record Length,3.0e+01,", "Sample Interval,1.0e-06,", "Source,CH1,", *[",,"] * 27]
    for number, channel in enumerate(values, start=1):
        write_file(
            f"ALL0003/F0003CH{number}.CSV",
            format_lines(setting_cells, [f"{n / 1e6:14.9f}" for n in range(30)], channel, end=","),
        )
    data = read(tmp_path)
    assert (data.channels, data.rate, data.X.tolist()) == (["ch1.value", "ch2.value"], 1e6, [values.tolist()])
    assert read(tmp_path / "ALL0003/F0003CH1.CSV", time="column_4", channels="column_5").X.tolist() == [
        [values[0].tolist()]
    ]


@pytest.mark.parametrize("end", ["", "  ", ";"])
def test_unit_and_cycle_columns_are_inferred(write_file, make_noise, end):
    values = make_noise(20, 60)
    data = read(
        write_file(
            "a.txt", format_lines(np.repeat([1, 2], 30), np.tile(range(1, 31), 2), *values, separator=" ", end=end)
        )
    )
    assert (data.ids.tolist(), data.X[1].tolist()) == (["1", "2"], values[:, 30:].tolist())


def test_rows_with_terminators_may_share_a_line(write_file):
    data = read(
        write_file("a.txt", "7,up,1.5,2.5;\n7,up,3.5,4.5,;\n\n7,up,5.5,6.5;7,up,7.5,8.5;\n" + "7,up,0.5,0.5;\n" * 9),
        group="column_1",
        label="column_2",
    )
    assert data.X[0, :, :4].tolist() == [[1.5, 3.5, 5.5, 7.5], [2.5, 4.5, 6.5, 8.5]]


CASES = np.random.default_rng(0).normal(size=(4, 2, 6)).round(3)
LABELS = list("abab")


def make_row_per_channel_frame(name="channel", channels="xy"):
    steps = {f"t{step}": CASES[:, :, step].ravel() for step in range(6)}
    return pl.DataFrame(
        {"id": np.repeat(range(4), 2), name: list(channels) * 4, **steps, "label": np.repeat(LABELS, 2)}
    )


def make_long_frame(name="variable"):
    return (
        make_row_per_channel_frame(name)
        .unpivot(index=["id", name, "label"], variable_name="time")
        .with_columns(pl.col("time").str.slice(1).cast(int))
    )


CASE_TABLES = {
    "a row per channel": make_row_per_channel_frame,
    "channel by channel": lambda: make_row_per_channel_frame().sort("channel", maintain_order=True),
    "numbered channels": lambda: make_row_per_channel_frame("dim", (0, 1)),
    "channels under any name": lambda: make_row_per_channel_frame("lead"),
    "channels and no id": lambda: make_row_per_channel_frame().drop("id"),
    "variable and value": make_long_frame,
    "variable by variable": lambda: make_long_frame("kind").sort("kind", "id", "time"),
    "shuffled variables": lambda: make_long_frame().sample(fraction=1, shuffle=True, seed=0),
    "variables and no time": lambda: make_long_frame().drop("time"),
    "a dimension id": lambda: make_long_frame("dim_id"),
    "lists": lambda: pl.DataFrame(
        {"x": CASES[:, 0].tolist(), "age": [30] * 4, "y": CASES[:, 1].tolist(), "label": LABELS}
    ),
    "fixed-size arrays": lambda: pl.DataFrame({"x": CASES[:, 0], "y": CASES[:, 1], "label": LABELS}),
    "lists of lists": lambda: pl.DataFrame({"target": CASES.tolist(), "label": LABELS}),
    "a list per channel": lambda: make_row_per_channel_frame().select(
        "id", "channel", "label", values=pl.concat_list("^t\\d$")
    ),
    "pandas arrays": lambda: pd.DataFrame({"x": list(CASES[:, 0]), "y": list(CASES[:, 1]), "label": LABELS}),
    "pandas series": lambda: pd.DataFrame(
        {n: [pd.Series(row) for row in CASES[:, n]] for n in (0, 1)} | {"label": LABELS}
    ),
}


@pytest.mark.parametrize("table", CASE_TABLES)
def test_cases_round_trip_in_each_table_form(table):
    data = read(CASE_TABLES[table]())
    assert (data.X.tolist(), data.y.tolist()) == (CASES.tolist(), LABELS)


def test_lists_may_differ_in_length():
    data = read(pl.DataFrame({"x": [[1, 2, 3], [4]], "y": [[5, None], None]}))
    np.testing.assert_equal(data.X, [[[1, 2, 3], [5, np.nan, np.nan]], [[4], [np.nan]]])


@pytest.mark.parametrize(("step", "rate"), [(1, None), (0.5, 2)])
def test_time_list_and_time_column_give_same_rate(step, rate):
    long = pl.DataFrame({"time": step * np.arange(6), "x": [3, 1, 4, 1, 5, 9]})
    assert read(long.select(pl.all().implode())).rate == read(long).rate == rate


def test_lists_of_dates_keep_their_zone():
    timestamps = pl.Series("time", np.datetime64("2024-06-01T07:00", "us") + np.arange(6) * np.timedelta64(1, "s"))
    zoned = timestamps.dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Berlin")
    data = read(pl.DataFrame({"time": zoned, "x": [3, 1, 4, 1, 5, 9]}).select(pl.all().implode()), window=3)
    assert data.starts[0].isoformat() == "2024-06-01T09:00:00+02:00"


def test_lists_with_no_times_are_refused():
    with pytest.raises(InputError, match="column 'time' has no times"):
        read(pl.DataFrame({"time": pl.Series([[]], dtype=pl.List(pl.Float64)), "x": [[3, 1, 4]]}))


def test_empty_binary_cell_is_missing():
    frame = pl.DataFrame({"x": [3.0, 1, 4, 1], "label": [b"", b"", b"a", b"a"]})
    assert read(frame, window=2).y.tolist() == ["a"]


def test_missing_channel_row_is_reported():
    with pytest.raises(InputError, match="row 6: this case has no row for 'y'"):
        read(make_row_per_channel_frame()[:-1])


def test_sensor_column_constant_per_recording_is_not_joined(make_noise):
    frame = pl.DataFrame(
        {
            "id": np.repeat([1, 2], 9),
            "time": np.tile(range(9), 2),
            "sensor": np.repeat(["A", "B"], 9),
            "x": make_noise(18),
        }
    )
    assert read(frame).channels == ["x"]


def test_matlab_cases_and_bearing_names(tmp_path, make_noise):
    savemat(tmp_path / "cases.mat", {"X": CASES, "y": [1, 2, 1, 2]})
    data = read(tmp_path / "cases.mat")
    assert (data.X.tolist(), data.y.tolist()) == (CASES.tolist(), [1, 2, 1, 2])
    for number in (97, 105):
        variables = {f"X{number:03}_{end}_time": make_noise(50, 1) for end in ("DE", "FE")} | {f"X{number:03}RPM": 1797}
        savemat(tmp_path / f"{number}.mat", variables)
    assert read(tmp_path / "[0-9]*.mat", label="file", rate=12_000).channels == ["de_time", "fe_time"]


def test_edf_signals_at_two_rates_with_annotations(tmp_path, make_noise):
    signals = [
        edfio.EdfSignal(make_noise(6 * rate), rate, label=name) for name, rate in (("EEG Fz", 100), ("Resp", 25))
    ]
    annotations = [edfio.EdfAnnotation(0, 2, "rest"), edfio.EdfAnnotation(2, 4, "task")]
    edfio.Edf(signals, annotations=annotations).write(tmp_path / "a.edf")
    data = read(tmp_path, label="annotation", window="1s")
    assert (data.channels, data.rate, data.y.tolist()) == (["eeg fz", "resp"], 100, ["rest"] * 2 + ["task"] * 4)


def test_sheets_are_recordings_or_sensors(tmp_path, make_noise):
    def make_sheet():
        return [["time", "x"], *zip(np.arange(20) / 10, make_noise(20), strict=True)]

    write_excel(tmp_path / "takes.xlsx", {"walk": make_sheet(), "run": make_sheet()})
    write_excel(
        tmp_path / "sensors.xlsx",
        {"Accelerometer": make_sheet(), "Gyroscope": make_sheet(), "Metadata Time": make_sheet()},
    )
    assert read(tmp_path / "takes.xlsx", label="sheet").y.tolist() == ["walk", "run"]
    assert read(tmp_path / "takes.xlsx", sensor="sheet").channels == ["walk.x", "run.x"]
    assert len(read(tmp_path / "takes.xlsx", sheet="Run")) == 1
    assert read(tmp_path / "sensors.xlsx").channels == ["accelerometer.x", "gyroscope.x"]


def test_excel_keeps_small_numbers_and_text(tmp_path):
    write_excel(tmp_path / "a.xlsx", {"Data": [["amps", "label"], [1.25e-12, "01"], [0.123456789012, "01"]]})
    data = read(tmp_path / "a.xlsx")
    assert (data.X.tolist(), data.y.tolist()) == ([[[1.25e-12, 0.123456789012]]], ["01"])


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", ",\r\n"),
        lambda text: text.replace(", ", ",").replace(",", ";").replace(".", ","),
        lambda text: "sep=,\n\n" + text.replace("\n", "\n\n", 1),
        lambda text: text.replace(f"{START}.000000", "2022-04-15 05:20:00"),
    ],
)
def test_resaved_empatica_file_is_read(write_file, make_noise, transform):
    values = make_noise(3, 40)
    data = read(write_file("ACC.csv", transform(format_empatica(values, 32))))
    assert (data.rate, data.X.tolist()) == (32, [values.tolist()])


def test_row_per_sensor_and_axis(make_noise):
    values = make_noise(10, 4)
    names = {"sensor": ["acc", "acc", "gyro", "gyro"] * 10, "axis": list("xy") * 20}
    data = read(pl.DataFrame({"time": np.repeat(range(10), 4), **names, "value": values.ravel()}))
    assert (data.channels, data.X[0].tolist()) == (["acc.x", "acc.y", "gyro.x", "gyro.y"], values.T.tolist())
    assert (
        read_like(pl.DataFrame({"time": np.repeat(range(10), 4), **names, "value": 1.0}), data.layout).channels
        == data.channels
    )


def test_ambiguous_id_or_sensor_column_is_refused(make_noise):
    frame = pl.DataFrame({"time": np.tile(range(300), 2), "name": np.repeat(["p", "q"], 300), "value": make_noise(600)})
    with pytest.raises(InputError, match=r"`id`.*`sensor`"):
        read(frame, window=50)
    assert read(frame, window=50, sensor="name").channels == ["p", "q"]


def test_sole_matlab_array_may_have_any_name(tmp_path, make_noise):
    for name in ("inner", "outer"):
        savemat(tmp_path / f"{name}.mat", {"rate": 25, name: make_noise(20, 100), "sr": 4000})
    data = read(tmp_path, label="file")
    assert (data.X.shape, data.rate) == ((2, 20, 100), 4000)


@pytest.mark.parametrize(("position", "byte"), [(176, 99), (145, 8)])  # the values' type, and the complex flag
def test_invalid_matlab_tag_is_refused_before_loading(tmp_path, make_noise, position, byte):
    path = tmp_path / "a.mat"
    savemat(path, {"v": make_noise(9), "w": make_noise(9)})
    content = bytearray(path.read_bytes())
    content[position] = byte
    path.write_bytes(content)
    with pytest.raises(InputError, match="not a readable MATLAB file"):
        read(path)
