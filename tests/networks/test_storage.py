import json

import numpy as np
import pytest
from safetensors import safe_open

from tschorus.networks.chorustic.network import ChorusNetwork
from tschorus.networks.pyramid import Pyramid
from tschorus.networks.storage import load_network, save_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder


@pytest.mark.parametrize(
    ("network_class", "stored_names"),
    [
        (Pyramid, "firing_level least_difference"),
        (TS2VecEncoder, "reach"),
        (ChorusNetwork, "hidden inducing least_deviation most_features own_projections patch rounding_deviation taps"),
    ],
)
def test_saved_weights_keep_stored_field_names_and_round_trip(network_class, stored_names, tmp_path):
    network = load_network(network_class)
    save_network(network, path := tmp_path / "weights.safetensors")
    with safe_open(path, "numpy") as file:
        assert set(stored_names.split()) <= json.loads(file.metadata()["config"]).keys()
    loaded = load_network(network_class, path)
    assert loaded.config == network.config
    np.testing.assert_equal(loaded.weights, network.weights)
