import pickle
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest

import tschorus
from tschorus import InputError, TS2VecFM, TS2VecFMClassifier
from tschorus.models import schema, serialization
from tschorus.persistence.model_file import read_record, write_record

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "reference" / "model-file.md"


@pytest.fixture
def model_path(make_waves, tiny_weights, tmp_path):
    TS2VecFMClassifier(weights=tiny_weights).fit(*make_waves(4)).save(tmp_path / "model.tsc")
    return tmp_path / "model.tsc"


@pytest.mark.parametrize("tag", schema.PARTS)
def test_every_field_of_a_part_is_stored_and_documented(tag):
    part = schema.PARTS[tag]
    assert set(part.attributes.values()) == {field.name for field in fields(part.load_class())} - {"training"}
    assert schema.find_part_tag(part.load_class()) == tag
    (row,) = re.findall(rf"^\| `{tag}` \|.*", MANUAL_PATH.read_text("utf-8"), re.MULTILINE)
    if tag != "read-settings":
        assert set(re.findall(r"`(\w+)`", row)) >= set(part.attributes)


def test_renaming_class_and_attribute_keeps_file_readable(model_path, monkeypatch):
    @dataclass
    class RenamedScaler:
        center: np.ndarray
        gain: np.ndarray

    before = tschorus.load(model_path)
    monkeypatch.setattr("tschorus.heads.probes.RenamedScaler", RenamedScaler, raising=False)
    renamed_part = schema.Part("heads.probes:RenamedScaler", "gain", mean="center")
    monkeypatch.setitem(schema.PARTS, "feature-scaler", renamed_part)
    np.testing.assert_array_equal(tschorus.load(model_path).state_.scaler.center, before.state_.scaler.mean)


@pytest.mark.parametrize("change", [{"tag": "os.system"}, {"fields": {"surprise": 1}}])
@pytest.mark.parametrize("load", [serialization.load, serialization.load_predictor])
def test_unknown_tag_or_field_raises_upgrade_error(model_path, change, load):
    model = read_record(model_path)
    write_record(replace(model, fields={**model.fields, "state": replace(model.fields["state"], **change)}), model_path)
    with pytest.raises(InputError, match="newer tschorus"):
        load(model_path)


def test_predictor_matches_loaded_classifier(model_path, make_waves):
    model, X = tschorus.load(model_path), make_waves(3, seed=1)[0]
    predictor = serialization.load_predictor(model_path)
    np.testing.assert_array_equal(predictor.predict_proba(X), model.predict_proba(X))
    assert serialization.compute_fingerprint(
        pickle.loads(pickle.dumps(predictor))
    ) == serialization.compute_fingerprint(model)


def test_loading_embedder_as_predictor_raises(make_waves, tiny_weights, tmp_path):
    TS2VecFM(weights=tiny_weights).fit(make_waves(2)[0]).save(tmp_path / "model.tsc")
    with pytest.raises(InputError, match="does not classify"):
        serialization.load_predictor(tmp_path / "model.tsc")
