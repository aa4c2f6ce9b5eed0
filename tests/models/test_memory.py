"""Working memory follows the batch budget, not the number of cases or the longest series."""

import subprocess
import sys

import numpy as np
import pytest

from tschorus.networks.chorustic.network import ChorusNetwork
from tschorus.networks.pyramid import Pyramid, PyramidConfig
from tschorus.networks.storage import save_network
from tschorus.pretraining.chorustic import ChorusRun

PEAK_MEMORY_SCRIPT = """
import sys
from pathlib import Path
import numpy as np, tschorus

def measure_peak_megabytes(X):
    model.predict_proba(X)
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000

rng = np.random.default_rng(0)
X, long = rng.standard_normal((5000, 6, 128), dtype=np.float32), rng.standard_normal((6, 100_000))
model = getattr(tschorus, sys.argv[1])(weights=sys.argv[2], device="cpu").fit(X[:20], np.arange(20) % 2)
if hasattr(model, "n_draws"):
    model.set_params(n_draws=1).fit(X[:20], np.arange(20) % 2)
print(measure_peak_megabytes(X[:200]), measure_peak_megabytes(X), measure_peak_megabytes([*X[:200], long]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("model", ["Classifier", "TS2VecFMClassifier", "ChorusTICClassifier"])
def test_peak_memory_is_bounded_for_many_cases_and_long_series(model, tiny_weights, tmp_path):
    rng = np.random.default_rng(0)
    tiny_networks = {
        "Classifier": Pyramid.create_random(PyramidConfig.create_uniform(8, 32, 7), rng),
        "ChorusTICClassifier": ChorusNetwork.create_random(ChorusRun.PRESETS["smoke"].network, rng),
    }
    if model in tiny_networks:
        save_network(tiny_networks[model], tiny_weights := tmp_path / "tiny.safetensors")
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", PEAK_MEMORY_SCRIPT, model, tiny_weights])
    baseline_peak, many_cases_peak, long_series_peak = map(float, output.split())
    # All the cases' activations at once would take 120 MB a layer, and padding 200 to the long one 4 GB.
    assert many_cases_peak < baseline_peak + 60
    assert long_series_peak < baseline_peak + 200
