"""Measures models with a flash budget: python benchmarks/device.py FIELD_16_DIRECTORY WATCH_DIRECTORY [PLOT.png]

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm, and emlearn from PyPI. Instructions
are counted by an emulator, so they are not the cycles or times of a board.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import emlearn
import numpy as np
import scipy
from sklearn.ensemble import RandomForestClassifier
from timing import print_table

import tschorus
from tschorus.evaluation.benchmark.archive import find_datasets, read_splits

np.seterr(all="warn", under="ignore")  # NumPy's default, which importing emlearn changes to "raise"

BUDGETS = 20_000, 32_000, 256_000
COMPILER = "arm-none-eabi-gcc -Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard --specs=nano.specs -nostartfiles -I."
EMULATOR = "qemu-system-arm -M mps2-an386 -nographic -semihosting -icount shift=0 -kernel a.out"
# With `shift=0` an instruction takes 1 ns of emulated time, and the timer runs at 25 MHz.
INSTRUCTIONS_PER_TICK = 40
SELF_TEST_WINDOWS = 3
FOREST_SAMPLE_TREES = 20


def compile_firmware(directory: Path, *arguments: str) -> int:
    """Link `a.out`, and return its flash in bytes."""
    subprocess.run([*COMPILER.split(), *arguments, "-lm"], cwd=directory, check=True)
    text, data = subprocess.check_output(["arm-none-eabi-size", "a.out"], cwd=directory).split()[6:8]
    return int(text) + int(data)


def measure_flash(model: tschorus.Classifier, directory: Path) -> int:
    estimate = tschorus.export(model, directory / "model.c").flash_bytes
    size = compile_firmware(directory, "-Wl,-e,model_push_sample", "model.c")
    if not size <= estimate <= model.max_model_size:
        print(f"Over the limit: {size} bytes compiled, {estimate} estimated, {model.max_model_size} allowed")
    return size


def run_emulator(model: tschorus.Classifier, directory: Path) -> tuple[int, int]:
    """Return the instructions per window, and the bytes of arena and stack."""
    tschorus.export(model, directory / "model.c", self_test=True)
    main = Path(__file__).resolve().parent / "firmware" / "main.c"
    layout = "-Wl,-e,run_firmware,--section-start=.vectors=0,-Ttext=0x100,-Tdata=0x20000000"
    compile_firmware(directory, layout, "model.c", str(main))
    output = subprocess.check_output(
        EMULATOR.split(), cwd=directory, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, timeout=60
    )
    failure_count, ticks, ram_bytes = map(int, output.split())
    if failure_count:
        raise RuntimeError(f"The self-test found {failure_count} wrong outputs.")
    return ticks * INSTRUCTIONS_PER_TICK // SELF_TEST_WINDOWS, ram_bytes


def compute_simple_features(case: np.ndarray) -> np.ndarray:
    """Return each channel's moments, quantiles and band powers, and the correlations between channels."""
    case = np.nan_to_num(case)
    power = scipy.signal.welch(case, nperseg=min(256, case.shape[1]), nfft=256)[1]
    bands = [np.log(band.mean(axis=1) + 1e-12) for band in np.array_split(power, 16, axis=1)]
    with np.errstate(all="ignore"):
        correlations = np.atleast_2d(np.corrcoef(case))[np.triu_indices(len(case), 1)]
    quantiles = np.quantile(case, [0, 0.25, 0.5, 0.75, 1], axis=1)
    return np.nan_to_num(np.concat([case.mean(1), case.std(1), np.diff(case).std(1), *quantiles, *bands, correlations]))


def score_forests(train: tschorus.Dataset, test: tschorus.Dataset, directory: Path) -> list[float]:
    """Return the accuracy of the largest emlearn forest within each budget. Its feature extraction is not charged."""
    features, test_features = (np.array([compute_simple_features(case) for case in data.X]) for data in (train, test))
    # emlearn's trees read int16, so each feature is scaled to that range.
    low, span = features.min(axis=0), np.ptp(features, axis=0) + 1e-12
    features, test_features = (np.clip((rows - low) / span, -1, 2) * 10_000 // 1 for rows in (features, test_features))
    forest = RandomForestClassifier(300, random_state=0).fit(features, train.y)
    trees = forest.estimators_
    # The flash per node is measured on emlearn's export of the first trees.
    forest.estimators_ = trees[:FOREST_SAMPLE_TREES]
    source = emlearn.convert(forest, method="inline", dtype="int16_t").save(name="forest", include_proba=False)
    (directory / "forest.c").write_text(source)
    options = f"-I{emlearn.includedir}", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections,-e,forest_predict"
    node_counts = np.cumsum([tree.tree_.node_count for tree in trees])
    sizes = compile_firmware(directory, *options, "forest.c") * node_counts / node_counts[FOREST_SAMPLE_TREES - 1]
    accuracies = []
    for budget in BUDGETS:
        forest.estimators_ = trees[: np.searchsorted(sizes, budget)]
        votes = np.array([tree.predict(test_features) for tree in forest.estimators_], dtype=int)
        accuracies.append(np.mean(forest.classes_[scipy.stats.mode(votes).mode] == test.y))
    return accuracies


def measure_field(field_directory: Path, directory: Path) -> np.ndarray:
    """Return the mean accuracies of the full model, then of each budget, then of each forest."""
    results = []
    for name, path in find_datasets(field_directory).items():
        train, test = read_splits(path)
        accuracies, durations, sizes = [], [], []
        for budget in (None, *BUDGETS):
            started = time.process_time()
            model = tschorus.Classifier(max_model_size=budget).fit(train)
            durations.append(time.process_time() - started)
            accuracies.append(model.score(test))
            sizes += [measure_flash(model, directory)] if budget else []
        results.append(100 * np.array([*accuracies, *score_forests(train, test, directory)]))
        print(name, results[-1].round(1), sizes, f"fit time ratio {max(durations[1:]) / durations[0]:.1f}", flush=True)
    means = np.mean(results, axis=0)
    rows = zip(BUDGETS, *means[1:].reshape(2, -1), strict=True)
    header = [["flash", "tschorus", "forest"], ["no limit", f"{means[0]:.1f}", ""]]
    print_table(header + [[f"{budget // 1000} kB", f"{ours:.1f}", f"{forest:.1f}"] for budget, ours, forest in rows])
    return means


def measure_watch(watch_directory: Path, directory: Path) -> None:
    """Measure the accelerometer's windows of 125 steps in the four most common classes, on held-out people."""
    data = tschorus.read(watch_directory, channels="x_acc,y_acc,z_acc", group="folder", window=125, step=62)
    classes, counts = np.unique(data.y, return_counts=True)
    data = data[np.flatnonzero(np.isin(data.y, classes[np.argsort(-counts)[:4]]))]
    accuracies = []
    for budget in (None, 20_000):
        models = [(tschorus.Classifier(max_model_size=budget).fit(data[train]), test) for train, test in data.splits()]
        accuracies.append(100 * sum(model.score(data[test]) * len(test) for model, test in models) / len(data))
    costs = np.max([(measure_flash(model, directory), *run_emulator(model, directory)) for model, _ in models], axis=0)
    header = ["full model", "20 kB", "flash", "instructions", "RAM"]
    print_table([header, [*(f"{accuracy:.1f}" for accuracy in accuracies), *(f"{cost:,}" for cost in costs)]])


def draw_accuracies(means: np.ndarray, path: str) -> None:
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    kilobytes = [budget // 1000 for budget in BUDGETS]
    axes.axhline(means[0], color="#777777", linestyle="--", label="Classifier()")
    for label, values in zip(["max_model_size", "random forest"], means[1:].reshape(2, -1), strict=True):
        axes.semilogx(kilobytes, values, marker="o", label=label)
    axes.set(xlabel="flash, kB", ylabel="accuracy on Field-16, %", xticks=kilobytes, xticklabels=kilobytes)
    axes.minorticks_off()
    axes.legend()
    plt.savefig(path, dpi=110)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_path:
        measure_watch(Path(sys.argv[2]), Path(temporary_path))
        mean_accuracies = measure_field(Path(sys.argv[1]), Path(temporary_path))
    if len(sys.argv) > 3:
        draw_accuracies(mean_accuracies, sys.argv[3])
