import pytest
from sklearn.exceptions import NotFittedError

import tschorus
from tschorus import InputError, TS2VecFM, TS2VecFMClassifier
from tschorus.persistence import model_file


def test_corruption_at_any_offset_is_detected(make_waves, tiny_weights, tmp_path):
    TS2VecFMClassifier(weights=tiny_weights).fit(*make_waves(4)).save(tmp_path / "model.tsc")
    intact = (tmp_path / "model.tsc").read_bytes()
    offsets = (2, intact.index(b"n_channels") + 14, len(intact) // 2, len(intact) - 1)
    flipped = [intact[:offset] + bytes([intact[offset] ^ 1]) + intact[offset + 1 :] for offset in offsets]
    for content in (b"", b"a,b\n1,2\n", intact[:-9], tiny_weights.read_bytes(), *flipped):
        (tmp_path / "bad.tsc").write_bytes(content)
        with pytest.raises(InputError, match=r"bad\.tsc is damaged"):
            tschorus.load(tmp_path / "bad.tsc")


def test_newer_format_version_raises_upgrade_error(make_waves, tiny_weights, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", model_file.FORMAT_VERSION + 1)
        TS2VecFM(weights=tiny_weights).fit(make_waves(4)[0]).save(tmp_path / "model.tsc")
    with pytest.raises(InputError, match="newer tschorus"):
        tschorus.load(tmp_path / "model.tsc")


def test_failed_save_preserves_existing_file(make_waves, tiny_weights, tmp_path, monkeypatch):
    path = tmp_path / "model.tsc"
    path.write_text("old")
    with pytest.raises(NotFittedError):
        TS2VecFM().save(path)

    def raise_disk_full(descriptor):
        raise OSError("no space")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        TS2VecFM(weights=tiny_weights).fit(make_waves(4)[0]).save(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.tsc", "old")]
