import os
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import settings

from tschorus.cli import main
from tschorus.networks.storage import save_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder, TS2VecEncoderConfig

# Some tests import onnxruntime themselves, before the engine has turned its telemetry off.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"the public datasets are not in {directory}")
    return directory


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_network(
        TS2VecEncoder.create_random(
            TS2VecEncoderConfig(width=8, depth=4, outputs=32, max_train_length=16), np.random.default_rng(0)
        ),
        path,
    )
    return path


@pytest.fixture(scope="session")
def make_waves():
    """Return a factory of separable cases: noisy sines with one frequency per class."""

    def generate_waves(count=20, channels=2, length=64, classes=2, seed=0):
        rng = np.random.default_rng(seed)
        y = np.arange(count) % classes
        phase = rng.uniform(0, 2 * np.pi, (count, channels, 1))
        X = np.sin((0.25 + 0.6 * y)[:, None, None] * np.arange(length) + phase)
        return X + 0.1 * rng.standard_normal(X.shape), y

    return generate_waves


@pytest.fixture(scope="session")
def make_recording():
    """Return a factory of long-form tables: four seconds of "slow", then four of "fast"."""

    def generate_recording(rate=50, seed=0):
        rng = np.random.default_rng(seed)
        seconds = np.arange(8 * rate) / rate
        angle = 2 * np.pi * np.where(seconds < 4, 2, 7) * seconds + rng.uniform(0, 6)
        return pl.DataFrame(
            {
                "timestamp": 1_700_000_000_000 + np.round(1000 * seconds).astype(np.int64),
                "x": np.round(np.sin(angle) + 0.05 * rng.standard_normal(len(angle)), 4),
                "y": np.round(5 + 0.05 * rng.standard_normal(len(angle)), 4),
                "label": np.where(seconds < 4, "slow", "fast"),
            }
        )

    return generate_recording


@pytest.fixture
def study_directory(tmp_path, make_recording):
    """Return a directory with a subdirectory for each of three subjects, which holds two recordings."""
    for index in range(6):
        path = tmp_path / "study" / f"s{index // 2}" / f"take{index % 2}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        make_recording(seed=index).write_csv(path)
    return tmp_path / "study"


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Return a function that runs a command in this process, and returns its exit code or error, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tschorus", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run
