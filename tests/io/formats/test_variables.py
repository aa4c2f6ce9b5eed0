"""Axis order in NumPy, MATLAB and HDF5 files, trials in cell arrays, and HDF5 groups and attributes."""

import io
import struct
from itertools import permutations

import h5py
import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from tschorus import InputError, read
from tschorus.io.read import read_like

TRIALS = np.random.default_rng(0).normal(size=(6, 3, 48))
LABELS = [1, 2, 2, 1, 1, 2]
ROLES = np.array(["cases", "channels", "time"])


def write_hdf5(path, datasets, attributes=None):
    with h5py.File(path, "w") as root:
        for name, values in datasets.items():
            root[name] = values
        for name, values in (attributes or {}).items():
            root[name].attrs.update(values)
    return path


def write_array(path, array):
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        (savemat if path.suffix == ".mat" else write_hdf5)(path, {"X": array})
    return path


def make_cell(items):
    cell = np.empty(len(items), dtype=object)
    cell[:] = list(items)
    return cell


@pytest.mark.parametrize("suffix", [".npy", ".mat", ".h5"])
@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_axes_option_gives_the_order_and_is_stored(tmp_path, suffix, order):
    path = write_array(tmp_path / f"a{suffix}", TRIALS.transpose(order))
    data = read(path, axes=",".join(ROLES[list(order)]))
    np.testing.assert_array_equal(data.X, TRIALS)
    np.testing.assert_array_equal(read_like(path, data.layout).X, TRIALS)


@pytest.mark.parametrize("suffix", [".npy", ".mat", ".h5"])
def test_axes_option_applies_to_a_matrix(tmp_path, suffix):
    path = write_array(tmp_path / f"a{suffix}", TRIALS[0, :, :5])
    np.testing.assert_array_equal(read(path, axes="time,channels").X, [TRIALS[0, :, :5].T])
    np.testing.assert_array_equal(read(path, axes="cases,time").X, TRIALS[0, :, None, :5])


@pytest.mark.parametrize(
    ("axes", "message"),
    [("time,time,cases", "once each"), ("rows,time", "once each"), ("time,channels", "names 2 axes")],
)
def test_invalid_axes_are_refused(tmp_path, axes, message):
    with pytest.raises(InputError, match=message):
        read(write_array(tmp_path / "a.npy", TRIALS), axes=axes)


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_channels_last_array_is_transposed(tmp_path, suffix):
    np.testing.assert_array_equal(read(write_array(tmp_path / f"a{suffix}", TRIALS.swapaxes(1, 2))).X, TRIALS)


@pytest.mark.parametrize("suffix", [".npy", ".h5"])
def test_more_channels_than_steps_are_kept_if_time_is_smooth(tmp_path, make_noise, suffix):
    cases = make_noise(5, 60, 40).cumsum(axis=2)
    np.testing.assert_array_equal(read(write_array(tmp_path / f"a{suffix}", cases)).X, cases)


def test_npy_recording_with_a_row_per_timestep_is_refused(tmp_path, make_noise):
    with pytest.raises(InputError, match="`axes='time,channels'`"):
        read(write_array(tmp_path / "a.npy", make_noise(200, 3).cumsum(axis=0)))


@pytest.mark.parametrize("shape", [(3, 12, 40), (16, 40, 10)])
def test_ambiguous_matlab_x_is_refused(tmp_path, make_noise, shape):
    with pytest.raises(InputError, match=r"which axis.*`axes`"):
        read(write_array(tmp_path / "a.mat", make_noise(*shape)))


def test_model_channels_identify_the_matlab_axes(tmp_path):
    layout = read(write_array(tmp_path / "a.mat", TRIALS)).layout
    np.testing.assert_array_equal(read_like(write_array(tmp_path / "b.mat", TRIALS[:2]), layout).X, TRIALS[:2])


def test_cell_array_of_unequal_trials(tmp_path):
    trials = [trial[:, : 30 + index] for index, trial in enumerate(TRIALS)]
    savemat(tmp_path / "a.mat", {"X": make_cell(trials), "y": LABELS, "fs": 25})
    data = read(tmp_path / "a.mat")
    assert ([case.tolist() for case in data.X], data.y.tolist(), data.rate) == (
        [t.tolist() for t in trials],
        LABELS,
        25,
    )


def test_fieldtrip_trials(tmp_path):
    fields = {"trial": make_cell(TRIALS), "time": make_cell([np.arange(48) / 25 - 0.4] * 6), "fsample": 25}
    savemat(tmp_path / "a.mat", {"data": fields | {"label": make_cell(["Fz", "Cz", "Pz"]), "trialinfo": LABELS}})
    data = read(tmp_path / "a.mat", label="trialinfo")
    np.testing.assert_array_equal(data.X, TRIALS)
    assert (data.channels, data.y.tolist(), data.rate) == (["fz", "cz", "pz"], LABELS, 25)


def test_struct_array_of_labelled_vectors(tmp_path):
    items = [{"signal": trial[0], "label": label} for trial, label in zip(TRIALS, LABELS, strict=True)]
    savemat(tmp_path / "a.mat", {"s": make_cell(items)})
    data = read(tmp_path / "a.mat")
    assert (np.asarray(data.X).tolist(), data.y.tolist()) == (TRIALS[:, :1].tolist(), LABELS)


def test_cell_array_of_vectors_without_evidence_is_channels(tmp_path):
    savemat(tmp_path / "a.mat", {"acc": make_cell(TRIALS[0])})
    np.testing.assert_array_equal(read(tmp_path / "a.mat").X, TRIALS[:1])


def test_matlab_73_cell_array(tmp_path):
    path = tmp_path / "a.mat"
    with h5py.File(path, "w", userblock_size=512) as root:
        references = [root.create_dataset(f"#refs#/{index}", data=trial.T).ref for index, trial in enumerate(TRIALS)]
        root["trials"] = np.array([references], dtype=h5py.ref_dtype)
    path.write_bytes(b"MATLAB 7.3" + path.read_bytes()[10:])
    np.testing.assert_array_equal(read(path).X, TRIALS)


def test_no_matlab_variable_vanishes(tmp_path, make_noise):
    savemat(
        tmp_path / "a.mat",
        {"iq": make_noise(40) + 1j * make_noise(40), "graph": sparse.eye(3), "cube": make_noise(2, 2, 2, 2)},
    )
    data = read(tmp_path / "a.mat")
    assert data.channels == ["iq_real", "iq_imag"]
    assert all(name in " ".join(data.notes) for name in ("graph", "cube"))


@pytest.mark.parametrize("pattern", ["s{}/take/acc", "takes/trial_{}"])
def test_hdf5_groups_or_numbered_datasets_are_recordings(tmp_path, pattern):
    datasets = {pattern.format(index): trial.T for index, trial in enumerate(TRIALS)}
    owners = [name.removesuffix("/take/acc") for name in datasets]
    attributes = {name: {"label": label} for name, label in zip(owners, LABELS, strict=True)}
    data = read(write_hdf5(tmp_path / "a.h5", datasets, attributes | {"/": {"sampling_rate": 25}}))
    np.testing.assert_array_equal(data.X, TRIALS)
    assert (data.y.tolist(), data.rate) == (LABELS, 25)


def test_hdf5_sensors_are_joined_at_their_declared_rates(tmp_path):
    datasets = {name: np.sin(np.arange(4 * rate) / rate) for name, rate in (("emg", 40), ("force", 10))}
    data = read(write_hdf5(tmp_path / "a.h5", datasets, {"emg": {"fs": 40}, "force": {"dt": 0.1}}))
    assert (data.channels, data.rate) == (["emg", "force"], 40)
    np.testing.assert_allclose(data.X[0][:, :150], [datasets["emg"][:150]] * 2, atol=0.01)


def test_hdf5_sensor_groups_are_joined_on_their_times(tmp_path):
    times = {"acc": np.arange(80) / 20, "gyro": np.arange(10, 50) / 10}
    datasets = {f"{name}/{key}": values for name, t in times.items() for key, values in (("time", t), ("x", np.sin(t)))}
    data = read(write_hdf5(tmp_path / "a.h5", datasets))
    assert (data.channels, data.starts[0]) == (["acc.x", "gyro.x"], 1)
    np.testing.assert_allclose(*data.X[0], atol=0.01)


def test_hdf5_compound_dataset_is_a_table(tmp_path):
    rows = np.array([(index * 40, value, b"idle") for index, value in enumerate(TRIALS[0, 0])], "i8,>f8,S4")
    rows.dtype.names = "time_ms", "level", "label"
    data = read(write_hdf5(tmp_path / "a.h5", {"log": rows}))
    assert (data.channels, data.rate, data.y.tolist()) == (["level"], 25, ["idle"])


def test_hdf5_attributes_name_and_unpack_the_channels(tmp_path):
    attributes = {"columns": ["u", "w"], "scale_factor": 0.5, "_FillValue": -99}
    path = write_hdf5(tmp_path / "a.h5", {"m": [[2, 8], [-99, 4], [6, 0]]}, {"m": attributes})
    data = read(path)
    assert data.channels == ["u", "w"]
    np.testing.assert_array_equal(data.X[0], [[1, np.nan, 3], [4, 2, 0]])


def test_hdf5_data_in_other_files_is_reported_and_not_read(tmp_path):
    TRIALS[0, 0].tofile(tmp_path / "outside.bin")
    path = write_hdf5(tmp_path / "a.h5", {"x": TRIALS[0, 1], "linked": h5py.ExternalLink("b.h5", "x")})
    with h5py.File(path, "a") as root:
        root.create_dataset("raw", (48,), "f8", external=[(tmp_path / "outside.bin", 0, 384)])
    data = read(path)
    np.testing.assert_array_equal(data.X, TRIALS[:1, 1:2])
    assert any("raw, linked" in note for note in data.notes)


def test_numbered_hdf5_datasets_take_their_labels_from_a_vector(tmp_path):
    datasets = {f"takes/{index + 7}": trial for index, trial in enumerate(TRIALS)}
    data = read(write_hdf5(tmp_path / "a.h5", datasets | {"y": LABELS}))
    assert (np.asarray(data.X).tolist(), data.y.tolist()) == (TRIALS.tolist(), LABELS)


def test_numbered_hdf5_datasets_in_a_group_of_channels_are_channels(tmp_path):
    datasets = {f"channels/{index}": values for index, values in enumerate(TRIALS[0])}
    np.testing.assert_array_equal(read(write_hdf5(tmp_path / "a.h5", datasets)).X, TRIALS[:1])


def test_one_hot_labels_are_class_indices(tmp_path):
    assert read(write_hdf5(tmp_path / "a.h5", {"X": TRIALS, "Y": np.eye(4)[LABELS]})).y.tolist() == LABELS


def test_hdf5_heap_object_without_a_size_is_refused(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", {"x": TRIALS[0, 0]}, {"x": {"units": "V"}})
    content = path.read_bytes()
    offset = content.index(b"GCOL") + 16
    path.write_bytes(content[:offset] + bytes(16) + content[offset + 16 :])
    with pytest.raises(InputError, match="not a readable HDF5 file"):
        read(path)


def test_matlab_object_does_not_prevent_reading_the_arrays(tmp_path):
    def pack_element(type_code, content):
        return struct.pack("<II", type_code, len(content)) + content + bytes(-len(content) % 8)

    path = tmp_path / "a.mat"
    savemat(path, {"acc": TRIALS[0]})
    flags = pack_element(6, struct.pack("<II", 17, 0))  # the class of strings, tables and datetimes
    names = b"".join(pack_element(1, name) for name in (b"operator", b"MCOS", b"string"))
    content = path.read_bytes()
    reference = io.BytesIO()
    savemat(reference, {"r": np.zeros(6, dtype=np.uint32)})
    path.write_bytes(content + pack_element(14, flags + names + reference.getvalue()[128:]))
    data = read(path)
    np.testing.assert_array_equal(data.X, TRIALS[:1])
    assert any("not arrays of numbers" in note for note in data.notes)
