"""Segments, start times, annotations and skipped content of EDF, TDMS, LabVIEW, WFDB and Excel files."""

import datetime

import edfio
import nptdms
import numpy as np
import pytest
import wfdb
import xlsxwriter

from tschorus import InputError, read

START = np.datetime64("2023-03-09T22:15:00")
SECOND = np.timedelta64(1, "s")


def get_seconds(data):
    """Return the start of each case, in seconds after the first."""
    offsets = [start - data.starts[0] for start in data.starts]
    return [
        offset if isinstance(offset, float) else np.timedelta64(offset) / np.timedelta64(1, "s") for offset in offsets
    ]


def write_edf(path, signals, annotations=(), is_dated=True, **options):
    recording = edfio.Recording(startdate=START.item().date() if is_dated else None)
    annotations = [edfio.EdfAnnotation(*fields) for fields in annotations]
    options = {"starttime": START.item().time()} | options
    edfio.Edf(signals, recording=recording, annotations=annotations, **options).write(path)
    return path


@pytest.mark.parametrize("is_dated", [True, False])
def test_discontinuous_edf_keeps_its_gaps_and_annotations(tmp_path, make_noise, is_dated):
    signal = edfio.EdfSignal(make_noise(120), 20, label="Cz")
    path = write_edf(tmp_path / "a.edf", [signal], [(0, 3, "a"), (7, 3, "b")], is_dated)
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D")
    for old, new in ((5, 9), (4, 8), (3, 7)):
        content = content.replace(b"+%d\x14\x14" % old, b"+%d\x14\x14" % new)
    path.write_bytes(content)
    data = read(path, label="annotation", window="2s")
    assert (data.channels, data.rate, data.y.tolist(), get_seconds(data)) == (["cz"], 20, ["a", "b"], [0, 7])
    np.testing.assert_allclose(data.X[1][0], signal.data[60:100])


def test_edf_with_short_records_is_continuous(tmp_path, make_noise):
    path = write_edf(
        tmp_path / "a.edf", [edfio.EdfSignal(make_noise(600), 50)], [(1, 2, "a")], data_record_duration=0.1
    )
    assert len(read(path, window="4s")) == 3


@pytest.mark.parametrize("names", [("SC4011E0-PSG", "SC4011EH-Hypnogram"), ("night 2", "night 2_annotations")])
@pytest.mark.parametrize("is_dated", [True, False])
def test_edf_annotation_file_gives_the_labels(tmp_path, make_noise, names, is_dated):
    path = write_edf(tmp_path / f"{names[0]}.edf", [edfio.EdfSignal(make_noise(120), 20)], is_dated=is_dated)
    labels = write_edf(tmp_path / f"{names[1]}.edf", [], [(0, 2, "W"), (2, 4, "N1")], is_dated)
    write_edf(tmp_path / "other-Hypnogram.edf", [], [(0, 6, "R")], is_dated)
    assert read(tmp_path, label="annotation", window="2s").y.tolist() == ["W", "N1", "N1"]
    assert read(path, labels=labels, window="2s").y.tolist() == ["W", "N1", "N1"]
    with pytest.raises(InputError, match=r"no signals\. Pass it as `labels`"):
        read(labels)


def test_edf_annotation_file_is_aligned_by_its_start_time(tmp_path, make_noise):
    path = write_edf(tmp_path / "a.edf", [edfio.EdfSignal(make_noise(120), 20)])
    labels = write_edf(tmp_path / "a-events.edf", [], [(0, 2, "x"), (2, 2, "y")], starttime=datetime.time(22, 15, 2))
    for options in ({"label": "annotation"}, {"labels": labels}):
        data = read(path, window="2s", **options)
        assert (data.y.tolist(), data.starts[0]) == (["x", "y"], START + 2 * SECOND)


def write_tdms(path, *segments):
    with nptdms.TdmsWriter(path) as writer:
        for segment in segments:
            writer.write_segment([nptdms.ChannelObject(*channel) for channel in segment])
    return path


@pytest.mark.parametrize(
    ("delays", "expected"), [((0, 3, 6), [0, 2, 4, 6]), ((0, 0, 0), [0, 2, 4, 6]), ((0, 20, 23), [0, 20, 22, 24])]
)
def test_tdms_segments_have_their_start_times(tmp_path, make_noise, delays, expected):
    segments = [
        [("g", "x", make_noise(30), {"wf_increment": 0.1, "wf_start_time": START + delay * SECOND})] for delay in delays
    ]
    data = read(write_tdms(tmp_path / "a.tdms", *segments), window="2s")
    assert (get_seconds(data), data.starts[0].replace(tzinfo=None)) == (expected, START.item())


@pytest.mark.parametrize("delay", [{"wf_start_time": START + 2 * SECOND}, {"wf_start_offset": 2.0}])
@pytest.mark.parametrize("is_dated", [True, False])
def test_tdms_channels_are_aligned_by_their_start(tmp_path, make_noise, delay, is_dated):
    values = make_noise(80)
    properties = {"wf_increment": 0.1} | ({"wf_start_time": START} if is_dated or "wf_start_time" in delay else {})
    path = write_tdms(
        tmp_path / "a.tdms", [("g", "x", values[:60], properties), ("g", "y", values[20:], properties | delay)]
    )
    np.testing.assert_allclose(read(path).X[0], [values[20:60]] * 2, atol=1e-3)


def test_tdms_text_is_reported_and_complex_values_are_two_channels(tmp_path, make_noise):
    real, imaginary = make_noise(2, 30)
    path = write_tdms(tmp_path / "a.tdms", [("g", "iq", real + 1j * imaginary), ("Log", "entry", ["open", "shut"])])
    data = read(path)
    assert (data.channels, data.X[0].tolist()) == (["iq_real", "iq_imag"], [real.tolist(), imaginary.tolist()])
    assert any("Log/entry" in note for note in data.notes)


def test_tdms_rate_change_is_refused(tmp_path, make_noise):
    segments = [[("g", "x", make_noise(30), {"wf_increment": interval})] for interval in (0.1, 0.2)]
    with pytest.raises(InputError, match=r"interval of 'x' changes from 0\.1 to 0\.2"):
        read(write_tdms(tmp_path / "a.tdms", *segments))


def format_labview(*segments):
    text = "LabVIEW Measurement\t\nDate\t2023/03/09\nTime\t22:00:00\n***End_of_Header***\t\n"
    for second, intervals, names, rows in segments:
        text += f"\t\nDate\t2023/03/09\t\nTime\t22:15:{second:02}\t\nDelta_X\t{intervals}\t\n***End_of_Header***\t\n"
        text += f"{names}\tComment\n" + "".join("\t".join(map(str, row)) + "\n" for row in rows)
    return text


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize(("seconds", "expected"), [((0, 3), [0, 2, 4]), ((0, 40), [0, 40])])
def test_labview_segments_have_their_start_times(write_file, make_noise, has_times, seconds, expected):
    times = np.arange(30) / 10 if has_times else [""] * 30
    segments = [(second, 0.1, "X_Value\tp", zip(times, make_noise(30), strict=True)) for second in seconds]
    data = read(write_file("a.lvm", format_labview(*segments)), window="2s")
    assert (data.channels, get_seconds(data), data.starts[0]) == (["p"], expected, START)


def test_labview_channels_have_their_own_intervals(write_file):
    fast, slow = np.arange(80) / 20, np.arange(40) / 10
    rows = [
        [time, np.sin(time), *((slow[index], np.sin(slow[index])) if index < 40 else ("", ""))]
        for index, time in enumerate(fast)
    ]
    data = read(write_file("a.lvm", format_labview((0, "0.05\t\t0.1", "X_Value\tp\tX_Value\tq", rows))))
    assert data.rate == 20
    np.testing.assert_allclose(data.X[0][:, :78], [np.sin(fast[:78])] * 2, atol=0.01)


def write_wfdb(directory, name, values, **options):
    options = {"fs": 50, "formats": ["212"], "channel_names": ["II"], "units": ["mV"]} | options
    wfdb.write_signals(directory / name, values, kind="physical", **options)
    return directory / f"{name}.hea"


def write_annotations(path, samples, symbols, notes=None):
    wfdb.write_annotations(
        path, wfdb.Annotation(path.stem, path.suffix[1:], np.array(samples), symbols, aux_note=notes)
    )
    return path


def test_wfdb_rhythms_and_beats_are_labels(tmp_path, make_noise):
    path = write_wfdb(tmp_path, "r1", make_noise(200, 1), comments=["Dx: flutter"])
    notes = ["(N", "", "", "(AFL", "", ""]
    labels = write_annotations(tmp_path / "r1.atr", [0, 25, 75, 100, 125, 175], list("+NV+NA"), notes)
    assert read(tmp_path, label="annotation", window="1s").y.tolist() == ["N", "N", "AFL", "AFL"]
    assert read(path, labels=labels, window="1s").y.tolist() == ["N", "N", "AFL", "AFL"]
    assert read(path, label="beat", window="1s").y.tolist() == list("NVNA")
    assert read(path.with_suffix(".dat"), label="dx").y.tolist() == ["flutter"]


def test_wfdb_epoch_annotations_cover_their_epoch(tmp_path, make_noise):
    path = write_wfdb(tmp_path, "r1", make_noise(2000, 1))
    write_annotations(tmp_path / "r1.apn", [0, 500, 1000], list("NAA"))
    assert read(path, label="apn", window="10s").y.tolist() == list("NAA")


def test_wfdb_signals_with_several_samples_per_frame_keep_their_rate(tmp_path, make_noise):
    values = [make_noise(400), make_noise(100)]
    options = {"formats": ["16"] * 2, "channel_names": ["ECG", "Resp"], "units": ["mV", "l"]}
    data = read(write_wfdb(tmp_path, "r1", values, samples_per_frame=[4, 1], **options))
    assert (data.channels, data.rate) == (["ecg", "resp"], 200)
    np.testing.assert_allclose(data.X[0][0, :390], values[0][:390], atol=1e-3)


def test_wfdb_segments_are_one_recording_with_gaps(tmp_path, write_file, make_noise):
    for name in ("part1", "part2"):
        write_wfdb(tmp_path, name, make_noise(150, 1))
    write_file("layout.hea", "layout 1 50 0\n~ 0 200/mV 12 0 0 0 0 II\n")
    write_file("night.hea", "night/4 1 50 320\nlayout 0\npart1 150\n~ 20\npart2 150\n")
    data = read(tmp_path, window="2s")
    assert (set(data.ids), data.starts.tolist()) == ({"night.hea"}, pytest.approx([0, 3.4]))


@pytest.mark.parametrize("name", ["absent.dat", "../outside.dat"])
def test_wfdb_signal_file_must_be_beside_the_header(write_file, name):
    write_file("outside.dat", "0" * 40)
    with pytest.raises(InputError, match=f"needs the file '{name}' in its directory"):
        read(write_file("record/r1.hea", f"r1 1 50 20\n{name} 16\n"))


def write_workbook(path, sheets, number_formats=()):
    with xlsxwriter.Workbook(path) as workbook:
        formats = [workbook.add_format({"num_format": number_format}) for number_format in number_formats]
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                for column, cell in enumerate(row):
                    sheet.write(index, column, cell, *formats[column : column + 1])
    return path


@pytest.mark.parametrize("sheet", [None, "Gyroscope"])
def test_phyphox_workbook_keeps_its_pauses(tmp_path, make_noise, sheet):
    rows = [["Time (s)", "x (rad/s)"], *zip(np.arange(60) / 10, make_noise(60), strict=True)]
    events = [["event", "experiment time"], ["START", 0], ["PAUSE", 2.95], ["START", 2.95]]
    path = write_workbook(tmp_path / "a.xlsx", {"Gyroscope": rows, "Metadata Time": events})
    assert read(path, window="2s", sheet=sheet).starts.tolist() == [0, 3]


def test_date_cells_and_time_cells_are_one_clock(tmp_path, make_noise):
    rows = [["Date", "Time", "x"], *([44994, (80100 + second) / 86400, make_noise(1)[0]] for second in range(30))]
    data = read(write_workbook(tmp_path / "a.xlsx", {"Log": rows}, ["dd/mm/yyyy", "hh:mm:ss"]))
    assert (data.starts[0], data.rate) == (START, 1)
