import numpy as np
import pytest
from sklearn.preprocessing import FunctionTransformer

import tschorus
from tschorus import Classifier, InputError, TS2VecFM
from tschorus.models.default import ridge_model


def make_cases(count, seed):
    """The class is whether the first step exceeds the 18th, which the other features barely encode."""
    X = np.random.default_rng(seed).standard_normal((count, 1, 64))
    return X, X[:, 0, 0] > X[:, 0, 17]


def compute_oracle_features(X):
    return np.array([[np.sign(case[0, 0] - case[0, 17]), 7, np.nan] for case in X])


@pytest.mark.parametrize("max_dual_cases", [None, 1000, 30])
def test_informative_extra_block_is_used(monkeypatch, max_dual_cases):
    monkeypatch.setattr(ridge_model, "_MAX_NYSTROEM_FEATURES", 500)
    if max_dual_cases:
        monkeypatch.setattr(ridge_model, "MAX_LANDMARKS", 30)
        monkeypatch.setattr(ridge_model, "get_max_dual_cases", lambda _: max_dual_cases)
    extras = [FunctionTransformer(compute_oracle_features), FunctionTransformer(lambda X: X[..., 30:40])]
    baseline_accuracy, extended_accuracy = (
        Classifier(extra_features=extra_features).fit(*make_cases(60, 0)).score(*make_cases(100, 1))
        for extra_features in (None, extras)
    )
    assert baseline_accuracy < 0.85
    assert extended_accuracy == 1


def test_unequal_lengths_and_cross_validation():
    X, y = make_cases(40, 0)
    ragged = [case[:, : 24 + index] for index, case in enumerate(X)]
    assert (
        tschorus.evaluate(Classifier(extra_features=[FunctionTransformer(compute_oracle_features)]), ragged, y).accuracy
        == 1
    )


def test_only_tschorus_transformers_can_be_saved(make_waves, tiny_weights, tmp_path):
    (X, y), path = make_waves(8), tmp_path / "model.tsc"
    with pytest.raises(InputError, match="FunctionTransformer would need pickle"):
        Classifier(extra_features=[FunctionTransformer(compute_oracle_features)]).fit(X, y).save(path)
    assert not path.exists()
    model = Classifier(extra_features=[TS2VecFM(weights=tiny_weights)]).fit(X, y)
    model.save(path)
    np.testing.assert_array_equal(tschorus.load(path).predict_proba(X), model.predict_proba(X))
    with pytest.raises(InputError, match="cannot be exported"):
        tschorus.export(model, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("extra_features", "message"),
    [
        (TS2VecFM(), "must be a list"),
        ([FunctionTransformer(lambda X: X[:3])], "a row of numbers for each"),
        ([FunctionTransformer()], "returned 64 features per case, but 128 in fit"),
    ],
)
def test_invalid_transformers_raise(make_waves, extra_features, message):
    with pytest.raises(InputError, match=message):
        Classifier(extra_features=extra_features).fit(*make_waves(8)).predict(make_waves(8, length=32)[0])
