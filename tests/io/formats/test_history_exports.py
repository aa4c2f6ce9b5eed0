import numpy as np
import pytest

from tschorus import InputError, read

VALUES = np.random.default_rng(0).normal(size=(4, 30)).round(3)


def format_time(seconds):
    return f"{np.datetime64('2024-02-01T00:00:00') + np.timedelta64(seconds, 's')}Z"


def format_influx_block(series, tag="host"):
    """`series` has the field, tag value and values of each table."""
    lines = ["#datatype,string,long,dateTime:RFC3339,double,string,string", f",result,table,_time,_value,_field,{tag}"]
    for table, (field, tag_value, values) in enumerate(series):
        lines += [f",,{table},{format_time(5 * row)},{value},{field},{tag_value}" for row, value in enumerate(values)]
    return "\r\n".join(lines) + "\r\n\r\n"


def test_influx_blocks_give_one_channel_per_field(write_file):
    blocks = [("flow", "p1", VALUES[0])], [("mode", "p1", ["auto"] * 30)], [("open", "p1", ["true", "false"] * 15)]
    data = read(write_file("query.csv", "".join(map(format_influx_block, blocks))))
    assert (data.channels, data.rate, data.X.tolist()) == (["flow", "open"], 0.2, [[VALUES[0].tolist(), [1, 0] * 15]])
    assert any("Skipped" in note and "mode" in note for note in data.notes)


def test_influx_tags_identify_recordings_or_channels(write_file):
    path = write_file("query.csv", format_influx_block(zip("abab", ["p1", "p1", "p2", "p2"], VALUES, strict=True)))
    assert (read(path).ids.tolist(), read(path).X.tolist()) == (["p1", "p2"], VALUES.reshape(2, 2, 30).tolist())
    assert read(path, label="host", id="host").y.tolist() == ["p1", "p2"]
    assert read(path, label="host").y.tolist() == ["p1", "p2"]
    path = write_file("query.csv", format_influx_block(zip("tt", ["in", "out"], VALUES, strict=False)))
    assert read(path).channels == ["in.t", "out.t"]


def test_influx_error_has_the_line_number(write_file):
    text = format_influx_block([("a", "p", VALUES[0])]) + format_influx_block([("b", "p", [1, "1.2.3", *VALUES[1]])])
    with pytest.raises(InputError, match=r"query.csv, line 37, column '_value'"):
        read(write_file("query.csv", text))


def format_history(**changes):
    rows = [f"sensor.{name},{state},{format_time(time)}" for name, pairs in changes.items() for time, state in pairs]
    return "\n".join(["entity_id,state,last_changed", *rows]) + "\n"


def test_home_assistant_states_are_held(write_file):
    power = [(10 * row, VALUES[0, row]) for row in range(30) if not 5 < row < 25]
    door = [(0, "off"), (95, "on"), (200, "unavailable"), (250, "off")]
    data = read(write_file("history.csv", format_history(power=power, door=door, mode=[(0, "eco")])), window=30)
    assert (data.channels, data.rate) == (["sensor.door", "sensor.power"], 0.1)
    np.testing.assert_equal(data.X[0][0], [0] * 10 + [1] * 10 + [np.nan] * 5 + [0] * 5)
    np.testing.assert_equal(data.X[0][1], [*VALUES[0, :6], *[VALUES[0, 5]] * 19, *VALUES[0, 25:]])


def test_home_assistant_error_advice_works(write_file):
    path = write_file("history.csv", format_history(power=enumerate([1, 5, "fault", 2, 7])))
    with pytest.raises(InputError, match=r"history.csv, line 4.*`missing_values='fault'`"):
        read(path)
    np.testing.assert_equal(read(path, missing_values="fault").X[0], [[1, 5, np.nan, 2, 7]])
