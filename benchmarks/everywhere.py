"""Times every operation, in Python and on the command line: python benchmarks/everywhere.py [SIZE ...]"""

import subprocess
import sys
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from timing import make_tones, measure_best_seconds, print_table

import tschorus

# cases, channels, length, classes
SIZES = {
    "tiny": (20, 1, 30, 2),
    "typical": (240, 3, 90, 4),
    "10x cases": (2400, 3, 90, 4),
    "10x length": (240, 3, 900, 4),
    "10x channels": (240, 30, 90, 4),
    "10x classes": (240, 3, 90, 40),
}
COMMANDS = {
    "embed": "embed data.csv -o features.npy",
    "fit": "fit data.csv -o model.tsc",
    "predict": "predict model.tsc data.csv -o labels.csv",
    "evaluate": "evaluate data.csv",
    "evaluate --report": "evaluate data.csv --report report.html",
}


def write_csv(n_cases: int, channels: int, length: int, classes: int) -> None:
    X, y = make_tones(n_cases, channels, length, classes)
    values = {f"sensor_{chr(97 + index // 26)}{chr(97 + index % 26)}": X[:, index].ravel() for index in range(channels)}
    keys = {"id": np.arange(n_cases).repeat(length), "label": y.repeat(length)}
    pl.DataFrame(keys | values).write_csv("data.csv", float_precision=4)


def time_python_api() -> dict[str, float]:
    results = {}
    operations = {
        "read": lambda: tschorus.read("data.csv"),
        "embed": lambda: tschorus.TS2VecFM().transform(results["read"]),
        "fit": lambda: tschorus.Classifier().fit(results["read"]),
        "predict": lambda: results["fit"].predict_proba(results["read"]),
        "evaluate": lambda: tschorus.evaluate(tschorus.Classifier(), results["read"]),
        "report": lambda: results["evaluate"].report("report.html"),
        "save": lambda: results["fit"].save("model.tsc"),
        "load": lambda: tschorus.load("model.tsc"),
    }
    return {
        name: measure_best_seconds(lambda name=name, function=function: results.update({name: function()}), repeats=1)
        for name, function in operations.items()
    }


def time_command(line: str) -> float:
    command = [sys.executable, "-m", "tschorus", *line.split()]
    return measure_best_seconds(lambda: subprocess.run(command, check=True, capture_output=True), repeats=1)


def main() -> None:
    columns = {}
    with TemporaryDirectory() as directory, chdir(directory):
        write_csv(*SIZES["tiny"])
        time_python_api()  # imports are timed with the commands
        for size in sys.argv[1:] or SIZES:
            write_csv(*SIZES[size])
            commands = {f"tschorus {name}": time_command(line) for name, line in COMMANDS.items()}
            columns[size] = time_python_api() | commands
    operations = next(iter(columns.values()))
    print_table(
        [["", *columns], *([name, *(f"{column[name]:.2f}" for column in columns.values())] for name in operations)]
    )


if __name__ == "__main__":
    main()
