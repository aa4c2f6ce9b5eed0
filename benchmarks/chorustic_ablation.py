"""Ablation of ChorusTIC: python benchmarks/chorustic_ablation.py ARCHIVE [DATASET,DATASET,...]

Components are disabled in the trained network. Without an archive, it runs on synthetic cross-channel episodes.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import RidgeClassifierCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import print_table

from tschorus import ChorusTICClassifier, TS2VecFMClassifier
from tschorus.data.cases import as_cases
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits
from tschorus.networks.chorustic.signal_encoder import SignalEncoder
from tschorus.networks.chorustic.symmetric_task import SymmetricTaskModel
from tschorus.pretraining.synthetic.episodes import sample_rule_episode
from tschorus.pretraining.synthetic.rules import CROSS_CHANNEL_RULES

EPISODES = 8
CASES = 80
LENGTH = 128


class WithoutChannelAttention(SignalEncoder):
    """Each slot attends to itself alone."""

    def _attend_over_channels(self, tokens, counts, block):
        return self.attend_single_token(tokens, block=block)


class WithoutColumnModelling(SymmetricTaskModel):
    """Every feature has the same gain."""

    def _compute_log_gains(self, variance, *rest):
        return np.zeros_like(variance)


class WithoutCentroids(SymmetricTaskModel):
    compute_logits = SymmetricTaskModel.compute_layer_logits


def predict_kernel_ridge(context: np.ndarray, codes: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Classify with an exponential cosine kernel, and the penalty that scored best on UCR-80."""
    scaler = StandardScaler().fit(context)
    context_rows, query_rows = (
        rows / np.linalg.norm(rows, axis=1)[:, None] for rows in map(scaler.transform, (context, queries))
    )
    targets = np.eye(codes.max() + 1)[codes]
    class_priors = targets.mean(axis=0)
    coefficients = np.linalg.solve(
        np.exp(context_rows @ context_rows.T - 1) + 0.03 * np.eye(len(context_rows)), targets - class_priors
    )
    return (np.exp(query_rows @ context_rows.T - 1) @ coefficients + class_priors).argmax(axis=1)


def run_ablations(path: Path) -> dict[str, float]:
    train, test = read_splits(path)
    model = ChorusTICClassifier().fit(train)
    state = model.state_
    task = state.task_model
    queries = state.embedding.embed_cases(as_cases(test), "cpu")
    flat_context = np.hstack(state.context)
    flat_queries = np.hstack(queries)

    def predict_in_context(queries=queries, **changes):
        return replace(state, **changes).get_ensemble("cpu").predict_proba(queries, "cpu").argmax(axis=1)

    def predict_with_embedding(embedding):
        context = embedding.embed_cases(as_cases(train), "cpu")
        return predict_in_context(embedding.embed_cases(as_cases(test), "cpu"), embedding=embedding, context=context)

    def predict_with_head(head):
        return make_pipeline(StandardScaler(), head).fit(flat_context, state.codes).predict(flat_queries)

    predictions = {
        "full model": state.get_ensemble("cpu").predict_proba(queries, "cpu").argmax(axis=1),
        "no column modelling": predict_in_context(task_model=WithoutColumnModelling(task.config, task.weights)),
        "no centroid head": predict_in_context(task_model=WithoutCentroids(task.config, task.weights)),
        "untrained task level": predict_in_context(
            task_model=SymmetricTaskModel.create_random(task.config, np.random.default_rng(0))
        ),
        "ridge": predict_with_head(RidgeClassifierCV(np.logspace(-2, 4, 13))),
        "kernel ridge": predict_kernel_ridge(flat_context, state.codes, flat_queries),
        "nearest neighbour": predict_with_head(KNeighborsClassifier(1, metric="cosine")),
    }
    if model.n_channels_ > 1:
        encoder = state.embedding.encoder
        without_attention = replace(state.embedding, encoder=WithoutChannelAttention(encoder.config, encoder.weights))
        predictions["no channel attention"] = predict_with_embedding(without_attention)
        for draws in (1, 4):
            drawn = ChorusTICClassifier(n_draws=draws).fit(train)
            predictions[f"n_draws={draws}"] = drawn.state_.predict_proba(as_cases(test), "cpu").argmax(axis=1)
    return {name: np.mean(model.classes_[values] == test.y) for name, values in predictions.items()}


def run_cross_channel_episodes() -> list[list[str]]:
    rng = np.random.default_rng(2024)
    models = {
        "ChorusTIC": ChorusTICClassifier(),
        "n_draws=4": ChorusTICClassifier(n_draws=4),
        "TS2Vec-FM": TS2VecFMClassifier(),
    }
    means = {}
    for rule in CROSS_CHANNEL_RULES:
        scores = []
        for index in range(EPISODES):
            task = sample_rule_episode(rng, CASES, LENGTH, 2 + index % 4, rule, n_classes=2 + index // 4)
            X = [case[:, :length] for case, length in zip(task.series, task.lengths, strict=True)]
            y = task.labels
            scores.append([model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) for model in models.values()])
        means[rule.__name__] = np.mean(scores, axis=0)
    means["all"] = np.average(list(means.values()), axis=0, weights=list(CROSS_CHANNEL_RULES.values()))
    return [["rule", *models], *([name, *map("{:.1%}".format, values)] for name, values in means.items())]


def main() -> None:
    if len(sys.argv) == 1:
        print_table(run_cross_channel_episodes())
        return
    paths = find_datasets(Path(sys.argv[1]))
    results = [run_ablations(paths[name]) for name in (sys.argv[2].split(",") if sys.argv[2:] else paths)]
    common_variants = [name for name in results[0] if all(name in result for result in results)]
    print_table([[name, f"{np.mean([result[name] for result in results]):.2%}"] for name in common_variants])


if __name__ == "__main__":
    main()
