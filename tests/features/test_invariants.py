import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import tschorus
from tschorus import Classifier, Dataset, InputError
from tschorus.features.channels import compute_channel_states
from tschorus.features.invariants import build_invariants

NAMES = ["acc_x", "acc_y", "acc_z", "gyro_x", "gyro_y", "gyro_z", "pulse"]


@pytest.fixture(scope="module")
def make_imu_dataset(make_waves):
    def make_dataset(seed=0):
        X, y = make_waves(channels=7, seed=seed)
        X[:, 2] += 9.8
        return Dataset(X, y, channels=NAMES)

    return make_dataset


def transform_device(X, matrix):
    """Simulate a rotated or mirrored device. Angular velocity is an axial vector, so a reflection negates it."""
    return np.concatenate([matrix @ X[:, :3], np.linalg.det(matrix) * matrix @ X[:, 3:6], X[:, 6:]], axis=1)


def make_transform_matrix(invariant_to, seed):
    flip = np.diag(np.roll([-1.0, 1, 1], seed)) if "mirror" in invariant_to else np.eye(3)
    return flip @ Rotation.random(None, seed).as_matrix() if "rotation" in invariant_to else flip


@given(
    st.sampled_from(["rotation", "mirror", "rotation,mirror"]),
    st.integers(0, 1000),
    st.sampled_from([1e-200, 1, 1e200]),
)
def test_derived_channels_are_invariant(invariant_to, seed, scale):
    X = np.random.default_rng(seed).standard_normal((3, 7, 20))
    invariants = build_invariants(invariant_to, None, NAMES, 7)
    before, _ = invariants(X, compute_channel_states(X))
    after, _ = invariants(
        scale * transform_device(X, make_transform_matrix(invariant_to, seed)), compute_channel_states(X)
    )
    assert before.shape[1] == len(invariants.get_channel_names(NAMES))
    np.testing.assert_allclose(after / scale, before, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "triples", "references", "passthrough"),
    [
        ("x,y,z", [[0, 1, 2]], [0], []),
        ("gx,gy,gz,ax,ay,az,flux", [[0, 1, 2], [3, 4, 5]], [1, 1], [6]),
        ("x_gyro,x_acc,y_gyro,y_acc,z_gyro,z_acc", [[0, 2, 4], [1, 3, 5]], [1, 1], []),
        ("AccZ (g),AccY (g),AccX (g),roll,quat_w,quat_x,quat_y,quat_z", [[2, 1, 0]], [0], []),
        ("acc.x,acc.y,acc.z,gravity.x,gravity.y,gravity.z", [[0, 1, 2], [3, 4, 5]], [1, 1], []),
        (
            ",".join(f"{sensor}_{axis}" for sensor in ("arm_acc", "leg_acc", "arm_gyro", "leg_gyro") for axis in "xyz"),
            np.arange(12).reshape(4, 3).tolist(),
            [0, 1, 0, 1],
            [],
        ),
    ],
)
def test_triples_and_references_are_detected_by_name(names, triples, references, passthrough):
    invariants = build_invariants("rotation", None, names.split(","), names.count(",") + 1)
    assert (invariants.triples.tolist(), invariants.references.tolist(), invariants.passthrough_channels.tolist()) == (
        triples,
        references,
        passthrough,
    )


@pytest.mark.parametrize("triples", ["Acc X,acc_y,acc_z;3,4,5", [(0, 1, 2), NAMES[3:6]]])
def test_explicit_triples_are_parsed(triples):
    assert build_invariants("Mirror", triples, NAMES, 7).triples.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"invariant_to": "spin"}, "Choose 'rotation'"),
        ({"invariant_to": "rotation"}, "no names"),
        ({"triples": [(0, 1, 2)]}, "needs `invariant_to`"),
        ({"invariant_to": "mirror", "triples": [(0, 1, 2), (3, 4)]}, "three channels"),
        ({"invariant_to": "mirror", "triples": [(0, 1, 7)]}, "from 0 to 6"),
        ({"invariant_to": "mirror", "triples": [(0, 1, 1)]}, "twice"),
        ({"invariant_to": "mirror", "triples": (0, 1, 2), "extra_features": [tschorus.TS2VecFM()]}, "extra_features"),
    ],
)
def test_invalid_parameters_raise(make_imu_dataset, options, message):
    with pytest.raises(InputError, match=message):
        Classifier(**options).fit(make_imu_dataset().X, make_imu_dataset().y)


@pytest.mark.parametrize("invariant_to", ["rotation", "mirror"])
def test_saved_exported_and_streaming_predictions_are_invariant(make_imu_dataset, tmp_path, invariant_to):
    Classifier(invariant_to=invariant_to).fit(make_imu_dataset()).save(tmp_path / "m.tsc")
    model = tschorus.load(tmp_path / "m.tsc")
    new = make_imu_dataset(seed=1)
    new.X[0, :, 5:9] = np.nan
    new.X[1, 3:6] = np.nan
    expected = model.predict_proba(new)
    assert (expected.argmax(axis=1) == new.y).all()
    X = transform_device(new.X, make_transform_matrix(invariant_to, 2))
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-4)
    np.testing.assert_allclose(model.familiarity(X), model.familiarity(new), atol=1e-3)

    tschorus.export(model, tmp_path / "m.onnx")
    [exported] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], {"X": np.float32(X)})
    np.testing.assert_allclose(exported, expected, atol=1e-3)
    streamed = model.stream().push(np.hstack(list(X))).windows
    np.testing.assert_allclose([row["p_1"] for row in streamed], expected[:, 1], atol=1e-4)


def test_notes_name_the_derived_channels(make_imu_dataset):
    model = Classifier(invariant_to="rotation").fit(make_imu_dataset())
    assert any("acc_x, acc_y, acc_z" in note for note in model.familiarity_notes(make_imu_dataset(seed=1).X * 100))


@pytest.mark.parametrize("n_sensors", [2, 11])  # many channels are screened, and measured in each fold
def test_evaluation_keeps_the_names(make_waves, tmp_path, n_sensors):
    X, y = make_waves(12, channels=3 * n_sensors, length=32)
    names = [f"acc{sensor}_{axis}" for sensor in range(n_sensors) for axis in "xyz"]
    np.savez(tmp_path / "data.npz", X=X, y=y, channels=names)
    result = tschorus.evaluate(Classifier(invariant_to="rotation"), tschorus.read(tmp_path / "data.npz"), folds=2)
    assert result.accuracy == 1
