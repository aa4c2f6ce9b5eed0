from functools import partial

import numpy as np
import pytest
from scipy.special import softmax

from tschorus import ChorusTICClassifier, Classifier, Regressor, TS2VecFMClassifier

CLASSIFIERS = {"default": Classifier, "chorustic": ChorusTICClassifier} | {
    probe: partial(TS2VecFMClassifier, probe) for probe in ("logistic", "forest", "svm")
}


@pytest.fixture(params=CLASSIFIERS)
def classifier(request):
    """Each classifier, with the bundled weights."""
    return CLASSIFIERS[request.param]()


class OneHotRegressor:
    """A `Regressor` with a target for each class, so that the classifier tests apply to it."""

    def fit(self, X, y):
        self.model = Regressor().fit(X, np.eye(max(y) + 1)[y])
        return self

    def predict_proba(self, X):
        return softmax(self.model.predict(X), axis=1)

    def predict(self, X):
        return self.predict_proba(X).argmax(axis=1)

    def score(self, X, y):
        return np.mean(self.predict(X) == y)


@pytest.fixture(params=[*CLASSIFIERS, "regressor"])
def model(request):
    """Each classifier, and the regressor."""
    return (CLASSIFIERS | {"regressor": OneHotRegressor})[request.param]()
