"""CauKer: Gaussian processes with composed kernels, mixed through random causal graphs."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
from numpy.random import Generator
from scipy.linalg import cholesky, toeplitz
from scipy.special import expit

from tschorus.progress import track_progress

_PERIODS = (4, 4, 4, 6, 7, 10, 12, 14, 24, 26, 30, 40, 48, 52, 60, 96, 168, 336, 365, 672, 730)
_NODE_COUNT = 18
_MAX_PARENTS = 6
_OUTPUTS_PER_GRAPH = 4
# Factorizing a covariance matrix dominates the cost, so each gives several draws, shuffled among different graphs.
_DRAWS_PER_COVARIANCE = 16
_COVARIANCES_PER_SHUFFLE = 64

_ACTIVATIONS: tuple[Callable[[Generator, np.ndarray], np.ndarray], ...] = (
    lambda rng, x: rng.uniform(0.5, 2) * x + rng.uniform(-1, 1),
    lambda rng, x: np.maximum(x, 0),
    lambda rng, x: expit(x),
    lambda rng, x: np.sin(x),
    lambda rng, x: np.mod(x, rng.uniform(1, 5)),
    lambda rng, x: np.maximum(x, rng.uniform(0.01, 0.3) * x),
)


@cache
def _build_kernel_bank(length: int) -> list[np.ndarray]:
    """Return periodic, RBF, rational quadratic, white noise, constant and linear covariance matrices."""
    time = np.linspace(0, 1, length)
    by_distance = [
        *(np.exp(-2 * np.sin(np.pi * time * length / period) ** 2) for period in _PERIODS),
        *(np.exp(-(time**2) / (2 * scale**2)) for scale in (0.1, 1, 10)),
        *((1 + time**2 / (2 * alpha)) ** -alpha for alpha in (0.1, 1, 10)),
        *(variance * (time == 0) for variance in (0.1, 1.0)),
        np.ones(length),
    ]
    return [*map(toeplitz, by_distance), *(sigma**2 + np.outer(time, time) for sigma in (0, 1, 10))]


def _sample_gaussian_process(rng: Generator, length: int) -> np.ndarray:
    bank = _build_kernel_bank(length)
    first, *others = rng.integers(len(bank), size=rng.integers(1, 8))
    covariance = bank[first].copy()
    for kernel in others:
        combine = np.add if rng.random() < 0.5 else np.multiply
        combine(covariance, bank[kernel], out=covariance)
    covariance[np.diag_indices(length)] += 1e-11 * covariance.max()  # most compositions are singular
    return rng.standard_normal((_DRAWS_PER_COVARIANCE, length)) @ cholesky(covariance, check_finite=False)


def _sample_mean_term(rng: Generator, time: np.ndarray) -> np.ndarray:
    term = np.zeros_like(time)
    match rng.choice(["zero", "linear", "exponential", "spikes"]):
        case "linear":
            term = rng.uniform(-1, 1) * time + rng.uniform(-1, 1)
        case "exponential":
            term = rng.uniform(0.5, 1.5) * np.exp(rng.uniform(0.5, 1.5) * time)
        case "spikes":
            count = rng.integers(1, 6)
            term[rng.integers(len(time), size=count)] = rng.uniform(-5, 5, count)
    return term


def _iter_root_series(rng: Generator, length: int) -> Iterator[np.ndarray]:
    time = np.linspace(0, 1, length)
    while True:
        draws = np.concatenate([_sample_gaussian_process(rng, length) for _ in range(_COVARIANCES_PER_SHUFFLE)])
        for draw in rng.permutation(draws):
            combine = np.add if rng.random() < 0.5 else np.multiply
            yield draw + combine(_sample_mean_term(rng, time), _sample_mean_term(rng, time))


def _sample_graph_outputs(rng: Generator, roots: Iterator[np.ndarray], length: int) -> np.ndarray:
    nodes = np.empty((_NODE_COUNT, length))
    for node in range(_NODE_COUNT):
        parents = rng.permutation(node)[: rng.integers(min(node, _MAX_PARENTS) + 1)]
        if len(parents):
            mixture = rng.standard_normal(len(parents)) @ nodes[parents] + rng.standard_normal()
            nodes[node] = _ACTIVATIONS[rng.integers(len(_ACTIVATIONS))](rng, mixture)
        else:
            nodes[node] = next(roots)
    return nodes[rng.permutation(_NODE_COUNT)[:_OUTPUTS_PER_GRAPH]]


def generate_cauker_corpus(count: int, length: int = 512, seed: int = 0) -> np.ndarray:
    """Return unscaled univariate float32 series of shape `(count, length)`."""
    rng = np.random.default_rng(seed)
    roots = _iter_root_series(rng, length)
    corpus = np.empty((count, length), dtype=np.float32)
    with track_progress("Generating the corpus", count) as advance:
        for start in range(0, count, _OUTPUTS_PER_GRAPH):
            corpus[start : start + _OUTPUTS_PER_GRAPH] = _sample_graph_outputs(rng, roots, length)[: count - start]
            advance(_OUTPUTS_PER_GRAPH)
    return corpus
