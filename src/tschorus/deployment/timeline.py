"""Result tables with one row per case or per event. Every table starts with the columns id, start and end."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from tschorus.data.dataset import Dataset, as_dataset
from tschorus.data.events import decode_smoothed_codes, find_event_bounds, find_run_starts
from tschorus.data.recordings import TimeAxis
from tschorus.data.settings import get_target_names
from tschorus.data.windows import Windows, require_windows
from tschorus.errors import InputError
from tschorus.io.assembly.windowing import concatenate_mixed
from tschorus.models.registry import Task, get_task

if TYPE_CHECKING:
    from tschorus._utils.typing import SeriesInput
    from tschorus.models.anomaly.events import Event
    from tschorus.models.anomaly.fitted import FittedDetector
    from tschorus.models.default.fitted import FittedRegressor
    from tschorus.models.fitted import FittedModel

UNKNOWN_LABEL = "unknown"


def to_series(values: np.ndarray) -> pl.Series:
    return pl.Series(values.tolist(), strict=False) if values.dtype == object else pl.Series(values)


def get_case_bounds(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    if data.starts is not None and data.ends is not None:
        return data.starts, data.ends
    starts = data.X.offsets if isinstance(data.X, Windows) else np.zeros(len(data), dtype=int)
    return starts, starts + np.array([np.shape(case)[-1] for case in data.X])


def is_timezone_aware(times: np.ndarray) -> bool:
    return times.dtype == object and all(isinstance(time, datetime) for time in times)


def build_span_table(ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> pl.DataFrame:
    """Return the id, start and end columns. Times with a UTC offset become ISO text: a column has only one zone."""
    bounds = np.concatenate([starts, ends])
    if is_timezone_aware(bounds) and any(time.utcoffset() for time in bounds):
        bounds = np.array([time.isoformat(timespec="microseconds") for time in bounds])
    times = to_series(bounds)
    return pl.DataFrame({"id": to_series(ids), "start": times[: len(ids)], "end": times[len(ids) :]})


def get_case_ids(data: Dataset) -> np.ndarray:
    return np.arange(len(data)) if data.ids is None else data.ids


def build_case_table(data: Dataset) -> pl.DataFrame:
    """Return the id, start and end of each case."""
    return build_span_table(get_case_ids(data), *get_case_bounds(data))


def build_metadata_table(data: Dataset) -> pl.DataFrame:
    """Return each case's id, start and end, and its label and group if `data` has them."""
    cases = build_case_table(data)
    if data.y is not None:
        cases = cases.with_columns(label=to_series(data.y))
    if data.groups is not None:
        cases = cases.with_columns(group=to_series(np.asarray(data.groups)))
    return cases


def build_feature_table(embedder: Any, data: Dataset) -> pl.DataFrame:
    """Return each case's metadata and features."""
    names = embedder.get_feature_names_out().tolist()
    return build_metadata_table(data).hstack(pl.from_numpy(embedder.transform(data), schema=names, orient="row"))


def get_span_times(time_axis: TimeAxis, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the start and end times of `spans`, shape (2, n_spans), in the recording's dtype even for few spans."""
    first_steps = (0, 1 if time_axis.times is None else min(2, len(time_axis.times)))
    return time_axis.get_bounds(*np.array([first_steps, *spans]).T)[:, 1:]


def add_anomaly_columns(spans: pl.DataFrame, scores: np.ndarray, is_anomaly: np.ndarray) -> pl.DataFrame:
    """Return `spans`, which has a row per case or window, with score and anomaly columns."""
    return spans.with_columns(score=pl.Series(scores, dtype=pl.Float64), anomaly=pl.Series(is_anomaly))


def add_event_columns(detector: FittedDetector, spans: pl.DataFrame, events: Sequence[Event]) -> pl.DataFrame:
    """Return `spans`, which has a row per event, with score, channels, kind and severity columns."""
    names = detector.channel_names_
    channels = [", ".join(names[channel] for channel in event.channels) for event in events]
    scores = pl.Series([event.score for event in events], dtype=pl.Float64).round(2)
    kinds = pl.Series([event.kind for event in events], dtype=pl.String)
    severities = pl.Series([event.severity for event in events], dtype=pl.String)
    return spans.with_columns(
        score=scores, channels=pl.Series(channels, dtype=pl.String), kind=kinds, severity=severities
    )


def build_anomaly_event_table(detector: FittedDetector, data: Dataset, case_events: list[list[Event]]) -> pl.DataFrame:
    """Return a row per event. `case_events` is the result of `detector.find_events(data)`."""
    time_axes = [TimeAxis(rate=data.rate)] * len(data) if data.timings is None else data.timings
    # Each recording gets a placeholder row, so that the columns have the right dtypes even without events.
    times = [
        get_span_times(time_axis, [(0, 1), *((event.start, event.end) for event in events)])
        for time_axis, events in zip(time_axes, case_events, strict=True)
    ]
    cases = np.repeat(np.arange(len(data)), [1 + len(events) for events in case_events])
    is_event = np.diff(cases, prepend=-1) == 0
    spans = build_span_table(get_case_ids(data)[cases], *concatenate_mixed(times)).filter(pl.Series(is_event))
    return add_event_columns(detector, spans, [event for events in case_events for event in events])


def _build_detector_table(
    detector: FittedDetector, data: Dataset, segments: bool, event_options: dict[str, Any]
) -> pl.DataFrame:
    """Return a row per event for whole recordings or with `segments`, and otherwise a row per case."""
    if segments or event_options or (data.timings is not None and data.settings.form != "wide"):
        return build_anomaly_event_table(detector, data, detector.find_events(data, **event_options))
    scores = detector.score_samples(data)
    table = add_anomaly_columns(build_case_table(data), -scores, scores < detector.offset_)
    has_context = len(detector.state_.scorer.context_channels) > 0
    return table.with_columns(unseen_mode=pl.Series(detector.find_unseen_modes(data))) if has_context else table


def predict_score_table(model: Any, data: Dataset) -> pl.DataFrame:
    """Return a classifier's numeric columns: the probabilities, and familiarity if the model reports it."""
    if get_task(model) is Task.CLASSIFICATION:
        probabilities, familiarity = model.predict_proba_and_familiarity(data)
    else:  # another scikit-learn classifier, such as a pipeline
        probabilities, familiarity = model.predict_proba(data), None
    scores = pl.DataFrame(probabilities, schema=[f"p_{label}" for label in model.classes_], orient="row")
    return scores if familiarity is None else scores.with_columns(familiarity=pl.Series(familiarity))


def get_output_labels(model: Any, unknown: float | None) -> np.ndarray:
    """Return the classes. If `unknown` is set, return them as text, followed by "unknown"."""
    if unknown is None:
        return model.classes_
    if not 0 <= unknown <= 1:
        raise InputError(f"`unknown={unknown}` must be a familiarity from 0 to 1, such as 0.02.")
    if get_task(model) is None or model.monitor_ is None:
        raise InputError("`unknown` needs familiarity, which this model lacks. It needs refitting for that.")
    if UNKNOWN_LABEL in map(str, model.classes_):
        raise InputError(f"`unknown` would be ambiguous, because the model has a class named {UNKNOWN_LABEL}.")
    return np.array([*map(str, model.classes_), UNKNOWN_LABEL])


def compute_label_probabilities(scores: pl.DataFrame, unknown: float | None) -> np.ndarray:
    """Return shape (n_cases, n_output_labels). Familiarity below `unknown` gives "unknown" probability 1."""
    probabilities = scores.drop("familiarity", strict=False).to_numpy()
    if unknown is None:
        return probabilities
    is_unknown = scores["familiarity"].to_numpy()[:, None] < unknown
    return np.hstack([probabilities * ~is_unknown, is_unknown])


def add_label_columns(
    spans: pl.DataFrame, classes: np.ndarray, codes: np.ndarray, scores: pl.DataFrame
) -> pl.DataFrame:
    return spans.with_columns(label=to_series(classes).gather(codes)).hstack(scores)


def compute_overlap_midpoints(ends: np.ndarray, next_starts: np.ndarray) -> np.ndarray:
    """Return the boundaries between adjacent events: the midpoints of their windows' overlaps."""
    overlaps = ends - next_starts
    return next_starts + (overlaps / 2).astype(overlaps.dtype)


def _build_event_spans(data: Dataset, first_indices: np.ndarray, last_indices: np.ndarray) -> pl.DataFrame:
    """Return the id, start and end of each event."""
    case_starts, case_ends = get_case_bounds(data)
    starts = case_starts[first_indices]
    ends = case_ends[last_indices]
    if starts.dtype.kind not in "OU" or is_timezone_aware(starts):
        adjacent_indices = np.flatnonzero(~np.isin(first_indices, find_run_starts(require_windows(data.X))))
        midpoints = compute_overlap_midpoints(ends[adjacent_indices - 1], starts[adjacent_indices])
        starts[adjacent_indices] = midpoints
        ends[adjacent_indices - 1] = midpoints
    return build_span_table(get_case_ids(data)[first_indices], starts, ends)


def _build_regression_table(model: FittedRegressor, data: Dataset) -> pl.DataFrame:
    outputs = model.predict_outputs(data)
    familiarity = outputs.pop("familiarity", None)
    names = get_target_names(model.layout_, outputs["prediction"].shape[1])
    suffixes = [f"_{name}" for name in names] if len(names) > 1 else [""]
    columns = {name + suffix: outputs[name][:, target] for target, suffix in enumerate(suffixes) for name in outputs}
    table = build_case_table(data).hstack(pl.DataFrame(columns))
    return table if familiarity is None else table.with_columns(familiarity=pl.Series(familiarity))


def check_timeline_options(
    model: Any,
    is_windowed: bool,
    segments: bool,
    change_cost: float | None = None,
    unknown: float | None = None,
    sensitivity: float | None = None,
    min_duration: int | str | None = None,
) -> None:
    """Raise InputError if an option of `timeline` does not apply to `model`."""
    for name, option in (("sensitivity", sensitivity), ("min_duration", min_duration)):
        if option is not None and (is_windowed or get_task(model) is not Task.ANOMALY_DETECTION):
            raise InputError(f"`{name}` is for the events of an anomaly detector that was fitted without a window.")
    match get_task(model):
        case Task.ANOMALY_DETECTION:
            for name, value in (("change_cost", change_cost), ("unknown", unknown)):
                if value is not None:
                    raise InputError(f"`{name}` is for classifiers, but this model is an anomaly detector.")
            if segments and is_windowed:
                raise InputError(
                    "This detector scores each window separately. "
                    "For events, fit it on whole recordings, without a window."
                )
        case Task.REGRESSION:
            if segments or change_cost is not None or unknown is not None:
                raise InputError(
                    "`segments`, `change_cost` and `unknown` are for classes, but this model is a regressor."
                )
        case Task.FORECASTING:
            raise InputError("A forecaster has no timeline. Use its `predict` or `backtest` method.")
        case Task.EMBEDDING:
            raise InputError("An embedding model has no timeline. Use its `transform` method.")
        case _:
            if segments and not is_windowed:
                raise InputError("`segments` merges windows, but this model was fitted without `window`.")
            get_output_labels(model, unknown)


def has_window_setting(model: FittedModel) -> bool:
    """Return whether `model` was fitted on recordings that were cut into windows."""
    return bool(model.layout_ and model.layout_.settings.window)


def _build_classification_table(
    data: Dataset,
    labels: np.ndarray,
    scores: pl.DataFrame,
    segments: bool,
    change_cost: float | None,
    unknown: float | None,
) -> pl.DataFrame:
    probabilities = compute_label_probabilities(scores, unknown)
    if not segments:
        return add_label_columns(build_case_table(data), labels, probabilities.argmax(axis=1), scores)
    windows = require_windows(data.X)
    codes = decode_smoothed_codes(windows, probabilities, change_cost)
    first_indices, last_indices = find_event_bounds(windows, codes)
    means = np.add.reduceat(scores.to_numpy(), first_indices) / (last_indices - first_indices + 1)[:, None]
    mean_scores = pl.DataFrame(means, schema=scores.columns, orient="row")
    return add_label_columns(
        _build_event_spans(data, first_indices, last_indices), labels, codes[first_indices], mean_scores
    )


def _build_table_and_scores(
    model: Any,
    data: Dataset,
    segments: bool = False,
    change_cost: float | None = None,
    unknown: float | None = None,
    **event_options: Any,
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Return the timeline and, for a classifier or regressor, a per-case table that includes any familiarity."""
    check_timeline_options(model, isinstance(data.X, Windows), segments, change_cost, unknown, **event_options)
    if get_task(model) is Task.ANOMALY_DETECTION:
        event_options = {name: value for name, value in event_options.items() if value is not None}
        return _build_detector_table(model, data, segments, event_options), None
    if get_task(model) is Task.REGRESSION:
        table = _build_regression_table(model, data)
        return table, table
    scores = predict_score_table(model, data)
    labels = get_output_labels(model, unknown)
    return _build_classification_table(data, labels, scores, segments, change_cost, unknown), scores


def timeline(
    model: FittedModel,
    data: SeriesInput,
    segments: bool = False,
    change_cost: float | None = None,
    unknown: float | None = None,
    sensitivity: float | None = None,
    min_duration: int | str | None = None,
) -> pl.DataFrame:
    """Predict on `data`, and return a table with one row per case or per event.

    Parameters
    ----------
    model : estimator
        A fitted classifier, regressor or anomaly detector.
    data : Dataset or array-like
        The cases to predict on, usually from `model.read`.
    segments : bool, default=False
        Whether to merge consecutive windows with the same label into events. For a detector, whether to return
        events for cases that are not whole recordings.
    change_cost : float, optional
        With `segments`, the log probability that a change of label must gain. The default of 0 only merges
        neighbours with equal labels. A cost of 2 also removes fairly confident events of one window.
    unknown : float, optional
        For a classifier, the familiarity below which a case is labelled "unknown", such as 0.02.
    sensitivity : float, optional
        For a detector's events, the divisor of the thresholds. The default is 1, and a higher value gives more events.
    min_duration : int or str, optional
        For a detector, the length of the shortest event, in steps or as a time such as "2s".

    Returns
    -------
    polars.DataFrame
        The columns id, start and end, and then others that depend on the model. A classifier has label, one
        `p_<class>` per class, and familiarity. A regressor has prediction, lower, upper and familiarity. A detector
        has score, channels, kind and severity for each event in whole recordings, or score and anomaly for each other
        case.

    Raises
    ------
    InputError
        If `data` does not match the model, or an option does not apply to it.
    """
    return _build_table_and_scores(
        model, as_dataset(data), segments, change_cost, unknown, sensitivity=sensitivity, min_duration=min_duration
    )[0]


def build_timeline_with_notes(model: Any, data: Dataset, **options: Any) -> tuple[pl.DataFrame, list[str]]:
    """Return the timeline, and notes about unfamiliar cases and infinite intervals."""
    table, scores = _build_table_and_scores(model, data, **options)
    if scores is None or get_task(model) is None:
        return table, []
    if "familiarity" not in scores.columns:
        return table, ["This model was saved by an earlier tschorus. It needs refitting to report familiarity."]
    notes = model.familiarity_notes(data, scores["familiarity"].to_numpy())
    if get_task(model) is Task.REGRESSION:
        notes += model.state_.explain_infinite_intervals()
    return table, notes
