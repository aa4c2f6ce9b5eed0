import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from tschorus.models.ts2vec_fm.estimators import PROBES


@pytest.mark.parametrize("n_classes", [2, 4])
def test_probes_match_scikit_learn(n_classes):
    features, test_features = np.random.default_rng(0).standard_normal((2, 40, 6)).astype(np.float32)
    codes = np.arange(40) % n_classes
    for name, reference in (
        ("logistic", LogisticRegression(max_iter=500)),
        ("forest", RandomForestClassifier(200, random_state=0)),
    ):
        expected = reference.fit(features, codes).predict_proba(test_features)
        np.testing.assert_allclose(
            PROBES[name].fit(features, codes, None, 0).predict_proba(test_features), expected, atol=1e-5
        )
    reference_svm = SVC(C=1e4).fit(features, codes)
    is_unanimous = (
        reference_svm.decision_function(test_features).max(axis=1) > n_classes - 1.5
        if n_classes > 2
        else np.full(40, True)
    )
    predicted = PROBES["svm"].fit(features, codes, None, 0).predict_proba(test_features).argmax(axis=1)
    assert is_unanimous.sum() > 25
    np.testing.assert_array_equal(predicted[is_unanimous], reference_svm.predict(test_features)[is_unanimous])
