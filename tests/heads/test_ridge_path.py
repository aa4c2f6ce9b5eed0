import numpy as np
from sklearn.linear_model import Ridge

from tschorus.heads.ridge import fit_ridge_min_error, fit_ridge_one_standard_error

PENALTIES = 0.1, 10, 100, 1e6


def make_samples(seed, count, strength=1.0, noise=3.0):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(count, 20))
    return inputs + 5, strength * inputs[:, :3] + rng.normal(2, noise, (count, 3))


def test_blockwise_fit_matches_scikit_learn_at_the_best_penalty():
    (inputs, targets), (new_inputs, new_targets) = make_samples(0, 90), make_samples(1, 400)
    models = [Ridge(penalty).fit(inputs, targets) for penalty in PENALTIES]
    errors = [model.predict(new_inputs) - new_targets for model in models]
    best = models[np.argmin([np.sqrt(np.mean(residuals**2)) + np.abs(residuals).mean() for residuals in errors])]
    blocks = zip(np.split(inputs, [7, 50]), np.split(targets, [7, 50]), strict=True)
    fitted = fit_ridge_min_error(blocks, [(new_inputs, new_targets)], PENALTIES)
    assert fitted.penalty == best.alpha == 100
    np.testing.assert_allclose(fitted(new_inputs), best.predict(new_inputs), atol=1e-4)


def test_one_standard_error_rule_ignores_gains_within_period_variation():
    training = [make_samples(0, 2000)]
    stationary = [[make_samples(seed, 500)] for seed in range(1, 5)]
    nonstationary = [[make_samples(seed, 500, noise=2 * seed)] for seed in range(1, 5)]
    assert fit_ridge_one_standard_error(training, stationary, PENALTIES).penalty < 1e6
    assert fit_ridge_one_standard_error(training, nonstationary, PENALTIES).penalty == 1e6
