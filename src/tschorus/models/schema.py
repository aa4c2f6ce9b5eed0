"""The closed list of the parts that a model file may hold. docs/reference/model-file.md explains each field.

The tags and field names here are the file format, and do not change when classes or attributes are renamed. After
renaming an attribute, give the stored name as a keyword: `Part("heads.x:Head", "a", b="new_name")`.

Classes are referenced by import path, so loading imports only the parts in the file, and this module depends on no
model. A file selects among the tags, and cannot supply a path.
"""

from dataclasses import fields
from pkgutil import resolve_name
from typing import Any

from tschorus.data.settings import ReadSettings


class Part:
    """A dataclass, by its path within `tschorus`, and the attribute name for each of its stored fields."""

    def __init__(self, path: str, field_names: str = "", /, **renamed: str) -> None:
        self.path = f"tschorus.{path}"
        self.attributes = {name: name for name in field_names.split()} | renamed

    def load_class(self) -> Any:
        return resolve_name(self.path)


# A model's record holds its parameters, and those of these attributes that the model has.
FITTED_ATTRIBUTES = {
    "input": "input_",
    "state": "state_",
    "classes": "classes_",
    "class_weights": "class_weights_",
    "monitor": "monitor_",
    "space": "space_",
    "summary": "summary_",
}

PARTS = {
    "training-input": Part(
        "models.validation:TrainingInput",
        "n_channels windowed columns layout",
        shortest="min_length",
        longest="max_length",
    ),
    "layout": Part("data.settings:Layout", "settings channels rate units"),
    # The field names are the public options of `tschorus.read`.
    "read-settings": Part("data.settings:ReadSettings", " ".join(option.name for option in fields(ReadSettings))),
    # Familiarity and adaptation
    "monitor": Part(
        "models.descriptors.familiarity:FamiliarityMonitor",
        "statistics familiarity offsets labelled_space labelled_coefficients labelled_familiarity labelled_gate "
        "labelled_base_weight squared_kernel",
    ),
    "label-gate": Part("heads.adaptation:LabelGate", "class_mask radii boosts"),
    "channel-statistics": Part(
        "features.channel_statistics:ChannelStatistics",
        standardiser="standardizer",
        sizes="channel_rms",
        quietest="min_log_std",
    ),
    "familiarity": Part(
        "heads.familiarity:Familiarity",
        "statistics distance_range fault_range",
        lows="lower_bounds",
        highs="upper_bounds",
        neighbours="n_neighbors",
        usual="novelty_scales",
        held_out="held_out_scores",
        class_shares="class_priors",
        most_doubt="max_shrinkage",
        certainty_limits="confidence_cap_thresholds",
        most_certainty="confidence_cap",
    ),
    "descriptor-space": Part(
        "models.descriptors.kernels:DescriptorSpace", "flat_channels kernels", readout="extractor"
    ),
    "training-summary": Part(
        "models.training_summary:TrainingSummary", "rows codes locations band_edges levels amplitudes"
    ),
    # Classifier
    "default-state": Part("models.default.fitted:DefaultClassifierState", "model calibration"),
    "calibration": Part(
        "heads.calibration:Calibration", "slopes offsets", class_shares="class_priors", doubt="shrinkage"
    ),
    "ridge-model": Part(
        "models.default.ridge_model:RidgeModel", "feature_map coefficients landmark_coefficients intercepts"
    ),
    "feature-map": Part(
        "models.default.feature_map:FeatureMap", "flat_channels pool_scaler kernels extras", readout="extractor"
    ),
    "pyramid": Part("networks.pyramid:Pyramid", "config weights"),
    "pyramid-config": Part(
        "networks.pyramid:PyramidConfig",
        "widths detectors blocks_per_level segments pool_offset",
        firing_level="firing_threshold",
        least_difference="difference_epsilon",
    ),
    "readout": Part(
        "features.extraction:FeatureExtractor", "channels descriptors pairs pools encoded_channels invariants"
    ),
    "fixed-length-extractor": Part(
        "models.compact.extraction:FixedLengthExtractor",
        "channels descriptors pairs pools encoded_channels invariants length",
    ),
    "invariants": Part(
        "features.invariants:Invariants", "rotation mirror triples references", others="passthrough_channels"
    ),
    "descriptors": Part(
        "features.descriptors:Descriptors",
        "kinds quantiles outline_points scales band_edges envelope_edges frame_edges segments smoothing "
        "slope_points roughness_floor power_floor frame_power_floor",
        frame="frame_length",
    ),
    "pool-reader": Part("features.pooling:PoolExtractor", "pyramid columns stride", longest_piece="max_chunk_length"),
    "pool-scaler": Part(
        "features.scaling:PoolScaler", "mean gain weight", share="squared_norm", least_energy="norm_epsilon"
    ),
    "descriptor-kernel": Part(
        "models.descriptors.kernels:DescriptorKernel",
        "columns gain landmarks decay",
        standardiser="standardizer",
        height="amplitude",
    ),
    "standardiser": Part("features.scaling:Standardizer", "mean scale limit linear_range"),
    "extra-block": Part(
        "models.default.feature_map:ExtraFeatureBlock",
        "transformer columns gain",
        width="n_features",
        standardiser="standardizer",
    ),
    # Regressor
    "regressor-state": Part(
        "models.default.fitted:RegressorState",
        "model mean scale errors coverage group_error novelty_margin",
        is_flat="is_1d_target",
    ),
    "group-error": Part("heads.conformal:GroupError", "deviations degrees_of_freedom"),
    "novelty-margin": Part("heads.conformal:NoveltyMargin", "limits max_margin exponent edge"),
    "edge-margin": Part("heads.conformal:EdgeMargin", "edges deviations noise_margins"),
    # Embedder
    "embedder-state": Part("models.embedder.state:EmbedderState", "model"),
    # AnomalyDetector
    "anomaly-state": Part(
        "models.anomaly.scoring:AnomalyState",
        "scorer step_threshold case_threshold failure_limits calibration",
        sharp_threshold="localized_threshold",
    ),
    "failure-limits": Part("models.anomaly.failures:FailureLimits", "run_lengths gap_length tolerances"),
    "step-scorer": Part("models.anomaly.scoring:AdditiveScorer", "scale terms channel_weights level_range accepted"),
    "drift-calibration": Part(
        "models.anomaly.calibration:DriftCalibration", "initial_ratio spread_factor peak_quantile margin"
    ),
    "level-range": Part("models.anomaly.measures:LevelRange", "bounds margins"),
    "accepted-patterns": Part("models.anomaly.feedback:AcceptedPatterns", "patterns min_score"),
    "operating-modes": Part(
        "models.anomaly.context:OperatingModes", "channels tolerances slopes centres means log_stds"
    ),
    "signal-scale": Part("models.anomaly.measures:SignalScale", "centre scale modes"),
    "score-term": Part("models.anomaly.scoring:ScoreTerm", "measure weight", usual="median", spread="scale"),
    "spikes": Part("models.anomaly.measures:SpikeMeasure", "kernels"),
    "levels": Part("models.anomaly.measures:LevelMeasure", "length centre matrix"),
    "novelty": Part("models.anomaly.measures:NoveltyMeasure", "view neighbours"),
    "neighbours": Part("heads.outliers:NearestNeighbors", "gain references penalties distance_gains", centre="mean"),
    "outline-view": Part("features.sliding_windows:OutlineView", "length stride points"),
    "roughness-view": Part("features.sliding_windows:RoughnessView", "length stride scales floors"),
    "patterns-view": Part(
        "features.sliding_windows:PatternView",
        "length stride pyramid levels input_scales",
        every="detector_stride",
        near_ends="includes_boundaries",
    ),
    # TS2Vec-FM and TS2Vec
    "ts2vec-fm-state": Part("models.ts2vec_fm.state:TS2VecFMState", "embedding flat_channels scaler probe"),
    "ts2vec-fm-embedding": Part("models.ts2vec_fm.state:TS2VecFMEmbedding", "encoder length"),
    "ts2vec-state": Part("models.ts2vec.state:TS2VecState", "embedding probe scaler"),
    "ts2vec-embedding": Part("models.ts2vec.state:TS2VecEmbedding", "encoder scale"),
    "forecast-state": Part("models.ts2vec.state:ForecastState", "lag_map feature_map", reader="preprocessor"),
    "forecast-reader": Part("models.ts2vec.state:ForecastPreprocessor", "embedding interval"),
    "linear-map": Part("heads.ridge:LinearMap", "coefficients intercepts penalty"),
    "masking-scorer": Part(
        "models.ts2vec.scorers:MaskingScorer", "encoder", preparation="preprocessor", usual="mean", spread="std"
    ),
    "cold-start-scorer": Part("models.ts2vec.scorers:ColdStartScorer", "encoder differences"),
    "preparation": Part("features.stationarity:DifferencingScaler", "differences centre scale"),
    "encoder": Part("networks.ts2vec_encoder:TS2VecEncoder", "config weights"),
    "encoder-config": Part(
        "networks.ts2vec_encoder:TS2VecEncoderConfig",
        "views width depth outputs rank channels amplitude_range",
        reach="max_train_length",
    ),
    "channel-scale": Part("features.scaling:ChannelScaler", "centre scale flat_channels limit"),
    "feature-scaler": Part("heads.probes:FeatureScaler", "mean gain"),
    "logistic": Part("heads.probes:LogisticProbe", "coefficients intercepts"),
    "forest": Part(
        "heads.forest:Forest",
        "roots features thresholds children n_classes",
        shares="leaf_probabilities",
        share_classes="leaf_classes",
        share_offsets="leaf_offsets",
    ),
    "svm": Part("heads.svm:SupportVectorMachine", "vectors counts coefficients intercepts gamma inverse_temperature"),
    # ChorusTIC
    "symmetric-state": Part(
        "models.chorustic.state:SymmetricState",
        "embedding task_model mean_features context codes sample_weight evidence budget",
    ),
    "symmetric-budget": Part(
        "models.chorustic.ensembles:SymmetricBudget", "cache_bytes", most_context="max_context_cases"
    ),
    "symmetric-task": Part("networks.chorustic.symmetric_task:SymmetricTaskModel", "config weights"),
    "symmetric-task-config": Part(
        "networks.chorustic.symmetric_task:SymmetricConfig",
        "symmetric_layers token_width value_width token_hidden variance_prior_cases",
        most_features="max_features",
        rounding_deviation="rounding_std",
    ),
    "chorustic-state": Part(
        "models.chorustic.state:ChorusState",
        "embedding task_model mean_features context codes sample_weight shifts ensemble",
    ),
    "chorustic-embedding": Part("models.chorustic.state:ChorusEmbedding", "encoder slots scale"),
    "ensemble-config": Part(
        "models.chorustic.ensembles:EnsembleConfig",
        "n_shifts temperature probability_floor cache_bytes",
        most_context="max_context_cases",
        most_members="max_members",
    ),
    "signal-encoder": Part("networks.chorustic.signal_encoder:SignalEncoder", "config weights"),
    "signal-encoder-config": Part(
        "networks.chorustic.signal_encoder:SignalConfig",
        "width filters heads dual_layers readout_layers readout_head_size slot_features dropout rectified "
        "rotary_base mean_token length",
        taps="kernel_size",
        hidden="hidden_size",
        own_projections="per_slot_projections",
        patch="patch_size",
    ),
    "task-model": Part("networks.chorustic.task_model:TaskModel", "config weights"),
    "task-model-config": Part(
        "networks.chorustic.task_model:TaskConfig",
        "cell_width column_layers row_layers row_heads row_tokens context_layers context_heads "
        "context_hidden cell_features shortcut row_rotary_base prior_cases",
        inducing="n_inducing_points",
        least_deviation="min_std",
    ),
}

_TAGS_BY_PATH = {part.path: tag for tag, part in PARTS.items()}


def find_part_tag(part_class: type) -> str | None:
    """Return the tag of exactly `part_class`, or None if it is not in `PARTS`."""
    return _TAGS_BY_PATH.get(f"{part_class.__module__}:{part_class.__qualname__}")
