from contextlib import ExitStack, closing

import numpy as np
import polars as pl
import pytest

from tschorus.labelling.app.source import read_source
from tschorus.labelling.app.workspace import Workspace


@pytest.fixture
def recordings_directory(tmp_path):
    """Two recordings of 40 s at 50 Hz, whose frequency and amplitude alternate every 10 s: slow, fast, slow, fast."""
    directory = tmp_path / "recordings"
    directory.mkdir()
    rng = np.random.default_rng(0)
    seconds = np.arange(2000) / 50
    is_fast = seconds // 10 % 2 == 1
    for name in ("first", "second"):
        wave = np.where(is_fast, 4, 1) * np.sin(2 * np.pi * np.where(is_fast, 9, 2) * seconds + rng.uniform(0, 6))
        x, y = (wave + 0.1 * rng.standard_normal((2, len(seconds)))).round(3)
        pl.DataFrame({"time_s": seconds, "x": x, "y": y}).write_csv(directory / f"{name}.csv")
    return directory


@pytest.fixture
def open_workspace(recordings_directory, tmp_path):
    """Opens workspaces whose embeddings are normalized amplitude spectra, which are quicker than the encoder's."""
    with ExitStack() as stack:

        def open_one(data=recordings_directory, **options):
            source = read_source(data, **options)
            spectra = np.stack([np.abs(np.fft.rfft(np.nan_to_num(case[0]), 32)) + 1e-6 for case in source.cases.X])
            embeddings = (spectra / np.linalg.norm(spectra, axis=1, keepdims=True)).astype(np.float32)
            workspace = Workspace(source, tmp_path / "labels.csv", tmp_path / "model.tsc", embeddings)
            return stack.enter_context(closing(workspace))

        yield open_one


@pytest.fixture(autouse=True)
def replace_tsne(request, monkeypatch):
    """Only the browser tests need t-SNE's layout."""
    if "page" not in request.fixturenames:
        monkeypatch.setattr("sklearn.manifold.TSNE.fit_transform", lambda self, values: values[:, :2])


@pytest.fixture
def read_rows(tmp_path):
    return lambda: pl.read_csv(tmp_path / "labels.csv", infer_schema=False).rows()
