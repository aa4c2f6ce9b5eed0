"""Migrates format 1 to the current schema.

Format 1 names Python classes and their fields, and omits the constants that were in the code that wrote it. Those
constants are written out here, so that the current defaults can change. All dict keys are stored field names.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tschorus.networks.storage import migrate_version_1_pyramid_config
from tschorus.persistence.records import Record

type Node = dict[str, Any]

_SIGNAL_CONSTANTS = {"length": 512, "patch": 16}
_TASK_CONSTANTS = {"row_rotary_base": 100_000, "least_deviation": 1e-3, "prior_cases": 4}
_DESCRIPTORS = {
    "kinds": ("level", "outline", "roughness", "spectrum"),
    "quantiles": (0, 0.05, 0.25, 0.5, 0.75, 0.95, 1),
    "outline_points": 16,
    "scales": 7,
    "band_edges": (np.linspace(0, 0.5, 65), np.geomspace(1 / 1024, 0.5, 25)),
    "envelope_edges": None,
    "frame": 0,
    "frame_edges": (),
    "segments": 0,
    "smoothing": 0.0,
    "roughness_floor": 1e-5,
    "power_floor": 1e-7,
    "frame_power_floor": 0.0,
}


def _migrate_standardizer(node: Node) -> Record:
    return Record("standardiser", {"mean": node["mean"], "scale": node["scale"], "limit": 20.0, "linear_range": 2.0})


def _migrate_extractor(node: Node, encoder: Node, n_channels: int) -> Record:
    """Format 1 computes descriptors and pooled features for every channel."""
    config = Record("pyramid-config", migrate_version_1_pyramid_config(encoder["config"]))
    pyramid = Record("pyramid", {"config": config, "weights": encoder["weights"]})
    fields = {
        "channels": np.arange(n_channels),
        "descriptors": Record("descriptors", _DESCRIPTORS),
        "pairs": node["pairs"],
        "pools": Record("pool-reader", {"pyramid": pyramid, "columns": node["columns"], "longest_piece": 32_768}),
        "encoded_channels": np.arange(n_channels),
    }
    return Record("readout", fields)


def _migrate_kernel(node: Node) -> Record:
    fields = {
        "columns": np.arange(node["mean"].size),
        "standardiser": _migrate_standardizer({name: node[name].ravel() for name in ("mean", "scale")}),
        "gain": np.broadcast_to(node["gain"], node["mean"].shape).ravel(),
        "landmarks": node["landmarks"],
        "height": 1.6 * node["share"],
        "decay": 0.7,
    }
    return Record("descriptor-kernel", fields)


def _migrate_extra_block(node: Node, transformer: Record) -> Record:
    unchanged = {name: node[name] for name in ("width", "columns", "gain")}
    return Record("extra-block", unchanged | {"transformer": transformer, "standardiser": _migrate_standardizer(node)})


def _migrate_default_state(fitted: Node, parameters: Node) -> Record:
    design = fitted["design_"]["fields"]
    head = fitted["head_"]["fields"]
    extras = [block["fields"] for block in fitted.get("extras_", ())]
    feature_map = {
        "readout": _migrate_extractor(design["readout"]["fields"], fitted["encoder_"], len(design["flat_channels"])),
        "flat_channels": design["flat_channels"],
        "pool_scaler": Record("pool-scaler", design["pools"]["fields"] | {"share": 1.0, "least_energy": 0.05}),
        "kernels": {kind: _migrate_kernel(kernel["fields"]) for kind, kernel in design["kernels"].items()},
        "extras": tuple(_migrate_extra_block(block, migrate_estimator(block["transformer"])) for block in extras),
    }

    # The coefficient rows are: pooled features, centered and whitened similarities, extra features.
    n_pooled = design["pools"]["fields"]["mean"].size
    pooled, whitened, extra = np.split(head["coefficients"], [n_pooled, n_pooled + design["whitening"].shape[1]])
    landmark_coefficients = design["whitening"] @ whitened
    model = {
        "feature_map": Record("feature-map", feature_map),
        "coefficients": np.vstack([pooled, extra]),
        "landmark_coefficients": landmark_coefficients,
        "intercepts": head["intercepts"] - design["similarity_mean"] @ landmark_coefficients,
    }
    zeros = np.zeros(len(head["intercepts"]))
    calibration = {"slopes": zeros + head["sharpness"], "offsets": zeros, "class_shares": zeros, "doubt": 0.0}
    return Record(
        "default-state", {"model": Record("ridge-model", model), "calibration": Record("calibration", calibration)}
    )


def _migrate_network(tag: str, node: Node, constants: Node) -> Record:
    config = Record(f"{tag}-config", node["config"] | constants)
    return Record(tag, {"config": config, "weights": node["weights"]})


def _migrate_encoder(node: Node) -> Record:
    return _migrate_network("encoder", node, {"amplitude_range": 3.0})


def _migrate_channel_scaler(node: Node) -> Record:
    return Record("channel-scale", node["fields"] | {"limit": 1e8})


def _migrate_probe(node: Node) -> Record:
    fields = dict(node["fields"])
    if "sharpness" in fields:
        fields["inverse_temperature"] = fields.pop("sharpness")
    return Record({"Logistic": "logistic", "Forest": "forest", "SupportVectors": "svm"}[node["type"]], fields)


def _migrate_ts2vec_fm_embedding(fitted: Node, parameters: Node) -> Record:
    return Record(
        "ts2vec-fm-embedding", {"encoder": _migrate_encoder(fitted["encoder_"]), "length": parameters["length"]}
    )


def _migrate_ts2vec_fm_state(fitted: Node, parameters: Node) -> Record:
    fields = {
        "embedding": _migrate_ts2vec_fm_embedding(fitted, parameters),
        "flat_channels": fitted["flat_channels_"],
        "scaler": Record("feature-scaler", fitted["scaler_"]["fields"]),
        "probe": _migrate_probe(fitted["probe_"]),
    }
    return Record("ts2vec-fm-state", fields)


def _migrate_ts2vec_embedding(fitted: Node, parameters: Node) -> Record:
    fields = {"encoder": _migrate_encoder(fitted["encoder_"]), "scale": _migrate_channel_scaler(fitted["scale_"])}
    return Record("ts2vec-embedding", fields)


def _migrate_ts2vec_state(fitted: Node, parameters: Node) -> Record:
    fields = {"embedding": _migrate_ts2vec_embedding(fitted, parameters), "probe": _migrate_probe(fitted["probe_"])}
    return Record("ts2vec-state", fields)


def _migrate_chorustic_embedding(fitted: Node, parameters: Node) -> Record:
    reader = fitted["reader_"]["fields"]
    fields = {
        "encoder": _migrate_network("signal-encoder", fitted["encoder_"], _SIGNAL_CONSTANTS),
        "slots": reader["slots"],
        "scale": _migrate_channel_scaler(reader["scale"]),
    }
    return Record("chorustic-embedding", fields)


def _migrate_chorustic_state(fitted: Node, parameters: Node) -> Record:
    settings = list(fitted["network_"]["config"].items())
    signal_start = list(fitted["network_"]["config"]).index("width")  # the task level's settings come first

    def extract_level(prefix: str, config: list[Any]) -> Node:
        weights = fitted["network_"]["weights"].items()
        level_weights = {name.removeprefix(prefix): weight for name, weight in weights if name.startswith(prefix)}
        return {"config": dict(config), "weights": level_weights}

    ensemble = {
        "n_shifts": parameters["n_shifts"],
        "temperature": 0.9,
        "probability_floor": 1e-6,
        "cache_bytes": 512 << 20,
        "most_context": 10_000,
        "most_members": 32,
    }
    fields = {
        "embedding": _migrate_chorustic_embedding(
            fitted | {"encoder_": extract_level("signal.", settings[signal_start:])}, parameters
        ),
        "task_model": _migrate_network("task-model", extract_level("task.", settings[:signal_start]), _TASK_CONSTANTS),
        "mean_features": fitted["usual_features_"],
        "context": fitted["context_"],
        "codes": fitted["codes_"],
        "sample_weight": None,
        "shifts": fitted["shifts_"],
        "ensemble": Record("ensemble-config", ensemble),
    }
    return Record("chorustic-state", fields)


_MODELS: dict[str, tuple[str, Callable[[Node, Node], Record]]] = {
    "ChorusTIC": ("chorustic", _migrate_chorustic_embedding),
    "ChorusTICClassifier": ("chorustic-classifier", _migrate_chorustic_state),
    "Classifier": ("default-classifier", _migrate_default_state),
    "TS2Vec": ("ts2vec", _migrate_ts2vec_embedding),
    "TS2VecClassifier": ("ts2vec-classifier", _migrate_ts2vec_state),
    "TS2VecFM": ("ts2vec-fm", _migrate_ts2vec_fm_embedding),
    "TS2VecFMClassifier": ("ts2vec-fm-classifier", _migrate_ts2vec_fm_state),
}


def _migrate_layout(node: Node) -> Record:
    settings = Record("read-settings", node["fields"]["settings"]["fields"])
    return Record("layout", node["fields"] | {"settings": settings})


def _migrate_training_input(fitted: Node) -> Record:
    layout, length = fitted["layout_"], fitted.get("length_")
    fields = {
        "n_channels": fitted["n_channels_"],
        # For unequal lengths, format 1 stores only the maximum, and only for univariate data.
        "shortest": length,
        "longest": length or (fitted["n_features_in_"] if fitted["n_channels_"] == 1 else None),
        "windowed": bool(layout and layout["fields"]["settings"]["fields"]["window"]),
        "columns": None,
        "layout": layout and _migrate_layout(layout),
    }
    return Record("training-input", fields)


def migrate_estimator(estimator: Node) -> Record:
    tag, migrate_state = _MODELS[estimator["type"]]
    parameters = dict(estimator["parameters"])
    fitted = estimator["fitted"]
    if parameters.get("extra_features"):
        parameters["extra_features"] = tuple(map(migrate_estimator, parameters["extra_features"]))
    fields: Node = {"parameters": parameters}
    if fitted:
        fields |= {"input": _migrate_training_input(fitted), "state": migrate_state(fitted, parameters)}
    if "classes_" in fitted:
        fields |= {"classes": fitted["classes_"], "class_weights": fitted["class_weights_"]}
    return Record(tag, fields)
