"""Forecasting errors on the ETT datasets: python benchmarks/ts2vec_forecast.py DIRECTORY [--tables paper default]

DIRECTORY has ETTh1, ETTh2 and ETTm1 as .csv or .csv.gz files. The table `paper` compares the TS2Vec paper's protocol
with its published results. The table `default` compares the default forecaster with DLinear, at that paper's horizons.
Training crops are the forecaster's 201 steps. `--max-train-length 3000` gives the paper's, and takes far longer.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from timing import print_table

import tschorus

SEED = 42
# Where the training, validation and test rows end.
SPLITS = {"ETTh1": (8640, 11520, 14400), "ETTh2": (8640, 11520, 14400), "ETTm1": (34560, 46080, 57600)}
# Published mean squared errors by horizon: Yue et al. (2022), tables 7 and 8, and Zeng et al. (2023).
TS2VEC = {
    ("ETTh1", "univariate"): {24: 0.039, 48: 0.062, 168: 0.134, 336: 0.154, 720: 0.163},
    ("ETTh2", "univariate"): {24: 0.090, 48: 0.124, 168: 0.208, 336: 0.213, 720: 0.214},
    ("ETTm1", "univariate"): {24: 0.015, 48: 0.027, 96: 0.044, 288: 0.103, 672: 0.156},
    ("ETTh1", "multivariate"): {24: 0.599, 48: 0.629, 168: 0.755, 336: 0.907, 720: 1.048},
    ("ETTh2", "multivariate"): {24: 0.398, 48: 0.580, 168: 1.901, 336: 2.304, 720: 2.650},
    ("ETTm1", "multivariate"): {24: 0.443, 48: 0.582, 96: 0.622, 288: 0.709, 672: 0.786},
}
DLINEAR = {
    ("ETTh1", "multivariate"): {96: 0.375, 192: 0.405, 336: 0.439, 720: 0.472},
    ("ETTh2", "multivariate"): {96: 0.289, 192: 0.383, 336: 0.448, 720: 0.605},
}


def read_rows(directory: Path, dataset: str, kind: str) -> pl.DataFrame:
    path = min(directory.glob(f"{dataset}.csv*"), default=directory / f"{dataset}.csv")
    rows = pl.read_csv(path, try_parse_dates=True, infer_schema_length=None).head(SPLITS[dataset][-1])
    return rows.select("date", "OT") if kind == "univariate" else rows


def compute_errors(model: tschorus.TS2VecForecaster, rows: pl.DataFrame, n_training: int, start: int) -> np.ndarray:
    """Return the MSE and MAE of forecasts from row `start` on, in units of the training standard deviation."""
    values = rows.drop("date").to_numpy()
    y_true = sliding_window_view(values[start + 1 :], model.horizon, axis=0)
    errors = model.backtest(rows.head(-model.horizon), start) - y_true
    errors /= values[:n_training].std(axis=0)[:, None]
    return np.array([np.vdot(errors, errors) / errors.size, np.abs(errors).mean()])


def run_table(table: str, dataset: str, kind: str, options: argparse.Namespace) -> None:
    n_training, n_known, _ = SPLITS[dataset]
    rows = read_rows(options.directory, dataset, kind)
    model = tschorus.TS2VecForecaster(max_train_length=options.max_train_length, random_state=SEED, warm_start=True)
    saved = options.encoders and options.encoders / f"{dataset}-{kind}-{model.max_train_length}.tsc"
    if saved and saved.exists():
        model = tschorus.load(saved)
    model.set_params(lags=0 if table == "paper" else None, validation_fraction=1 - n_training / n_known)

    # TS2Vec's first forecast is made at the first test row, and DLinear's at the row before.
    start = n_known if table == "paper" else n_known - 1
    published = (TS2VEC if table == "paper" else DLINEAR)[dataset, kind]
    results = {}
    for horizon, published_error in published.items():
        model.set_params(horizon=horizon).fit(rows.head(n_known))
        if saved and not saved.exists():
            model.save(saved)
        results[str(horizon)] = [*compute_errors(model, rows, n_training, start), published_error]
    results["mean"] = np.mean(list(results.values()), axis=0)
    header = [f"{dataset} {kind}", "MSE", "MAE", "TS2Vec MSE" if table == "paper" else "DLinear MSE", "ratio"]
    metrics = {name: [*values, values[0] / values[2]] for name, values in results.items()}
    print_table([header, *([name, *(f"{metric:.3f}" for metric in values)] for name, values in metrics.items())])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tables", nargs="+", choices=["paper", "default"], default=["paper", "default"])
    parser.add_argument("--datasets", nargs="+", choices=SPLITS, default=list(SPLITS))
    parser.add_argument("--kinds", nargs="+", choices=["univariate", "multivariate"])
    parser.add_argument("--max-train-length", type=int, default=201, help="the training crop; the paper's is 3000")
    parser.add_argument("--encoders", type=Path, help="a directory in which to keep trained encoders for later runs")
    options = parser.parse_args()
    if options.encoders:
        options.encoders.mkdir(parents=True, exist_ok=True)
    for table in options.tables:
        for dataset, kind in TS2VEC if table == "paper" else DLINEAR:
            if dataset in options.datasets and kind in (options.kinds or [kind]):
                run_table(table, dataset, kind, options)


if __name__ == "__main__":
    main()
