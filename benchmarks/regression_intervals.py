"""Coverage and width of the regressor's 90% intervals, beyond the training range and after training on few groups.

python benchmarks/regression_intervals.py [--seed N]
"""

import argparse

import numpy as np

from tschorus import Regressor

SIGNALS = "amplitude", "frequency", "level"
STEPS = np.arange(100)
REPEAT_COUNT = 40


def generate_cases(
    rng: np.random.Generator, signal: str, targets: np.ndarray, noise: float, gains: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return sinusoids whose `signal` property is linear in the target."""
    amplitude, frequency, level = (targets[:, None] * (signal == name) for name in SIGNALS)
    waves = (1 + amplitude) * np.sin((0.6 + 0.4 * frequency) * STEPS + rng.uniform(0, 7, (len(targets), 1))) + level
    return np.reshape(gains, (-1, 1)) * waves + rng.normal(0, noise, waves.shape)


def measure_intervals(model: Regressor, cases: np.ndarray, targets: np.ndarray) -> tuple[float, float, float]:
    """Return the coverage, the median width and the fraction of infinite intervals."""
    lower, upper = model.predict_interval(cases)
    return np.mean((lower <= targets) & (targets <= upper)), np.median(upper - lower), np.isinf(upper).mean()


def print_row(name: str, results: list[tuple[float, float, float]]) -> None:
    coverages, widths, infinite = np.transpose(results)
    print(f"{name:22}{coverages.mean():10.1%}{coverages.min():10.1%}{np.median(widths):10.2f}{infinite.mean():10.1%}")


def run_extrapolation(rng: np.random.Generator) -> None:
    results: dict[str, list[tuple[float, float, float]]] = {}
    for signal in SIGNALS:
        for noise in (0.05, 0.2, 0.5):
            targets = rng.uniform(size=200)
            model = Regressor().fit(generate_cases(rng, signal, targets, noise), targets)
            test_sets = {"target 0 to 1": rng.uniform(size=200)}
            test_sets |= {
                f"target {value}": np.full(50, value) for value in (-0.5, -0.2, -0.1, 1.05, 1.1, 1.25, 1.5, 2, 4)
            }
            for name, targets in test_sets.items():
                cases = generate_cases(rng, signal, targets, noise)
                results.setdefault(name, []).append(measure_intervals(model, cases, targets))
    for name, rows in results.items():
        print_row(name, rows)


def run_few_groups(rng: np.random.Generator) -> None:
    """Each group has its own sensor gain, which cannot be told from the target."""
    for group_count in (2, 3, 5, 10):
        results = []
        for _ in range(REPEAT_COUNT):
            groups = np.arange(120) % group_count
            targets, test_targets = rng.uniform(size=(2, 120))
            gains, test_gains = np.exp(rng.normal(0, 0.1, (2, 120)))
            model = Regressor().fit(generate_cases(rng, "amplitude", targets, 0.1, gains[groups]), targets, groups)
            test_cases = generate_cases(rng, "amplitude", test_targets, 0.1, test_gains)
            results.append(measure_intervals(model, test_cases, test_targets))
        print_row(f"{group_count} groups", results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    generator = np.random.default_rng(parser.parse_args().seed)
    print(f"{'':22}{'coverage':>10}{'minimum':>10}{'width':>10}{'infinite':>10}")
    run_extrapolation(generator)
    run_few_groups(generator)
