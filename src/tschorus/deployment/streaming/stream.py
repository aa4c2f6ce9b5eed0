"""The `Stream` pipeline: parsing, reordering, rate and pause detection, resampling, and prediction."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tschorus._utils.atomic_write import check_output_path, remove_interrupted_writes
from tschorus.data.clocks import Clock, TimeZone
from tschorus.data.recordings import Recording, TimeAxis
from tschorus.data.settings import ReadSettings, count_span_samples
from tschorus.deployment.streaming.anomalies import AnomalyProcessor
from tschorus.deployment.streaming.base import StreamLog, StreamProcessor, Update, merge_updates
from tschorus.deployment.streaming.checkpoint import CheckpointCodec, ReplayFilter
from tschorus.deployment.streaming.chunks import InputChunk, TableParser, group_chunks_by_id, parse_array
from tschorus.deployment.streaming.clock import ClockTracker, StepEstimate
from tschorus.deployment.streaming.lines import read_line_batches
from tschorus.deployment.streaming.ordering import ReorderBuffer
from tschorus.deployment.streaming.processors import (
    ClassifierProcessor,
    FamiliarityReporter,
    WindowBuffer,
    WindowProcessor,
)
from tschorus.deployment.streaming.resampling import GridResampler, RatioResampler, StreamResampler
from tschorus.deployment.timeline import build_feature_table, check_timeline_options, has_window_setting
from tschorus.errors import InputError
from tschorus.io.formats.frames import build_frame_table, is_frame
from tschorus.io.read import build_request_like
from tschorus.models.anomaly.events import EVENT_STATE_CLASSES, EventSettings
from tschorus.models.registry import Task

if TYPE_CHECKING:
    import polars as pl
    from numpy.typing import ArrayLike

    from tschorus._utils.typing import FilePath, Frame, ReadOptionValue
    from tschorus.models.fitted import FittedModel

_MAX_PREVIOUS_IDS = 1000
_MAX_MACHINES = 1000  # beyond this, the recording that has been silent for the longest time is closed
_INITIAL_ROW_BOUNDS = 16, 200  # the clock is first measured on one window's rows, within these bounds
_FILE_OPTIONS = "include", "exclude", "sensor", "sheet", "split", "labels"


def _create_windows(model: FittedModel, settings: ReadSettings, log: StreamLog) -> WindowBuffer:
    rate = (model.layout_ and model.layout_.rate) or settings.rate
    if settings.window is None:
        raise InputError(
            "A stream needs a window length, but this model has no length recorded. Fit it on data read with `window`."
        )
    length = count_span_samples(settings.window, rate, "window")
    step = length if settings.step is None else count_span_samples(settings.step, rate, "step")
    return WindowBuffer(length, step, log)


class _RecordingPipeline:
    """The stages that process the chunks of one id."""

    def __init__(
        self,
        model: FittedModel,
        settings: ReadSettings,
        processor: StreamProcessor,
        windows: WindowBuffer | None,
        log: StreamLog,
    ) -> None:
        rate = model.layout_.rate if model.layout_ else None
        initial_row_count = int(np.clip(model.length_ or 0, *_INITIAL_ROW_BOUNDS))
        self.replay_filter: ReplayFilter | None = None
        self._reorder_buffer = ReorderBuffer(initial_row_count, log)
        self._clock = ClockTracker(settings, rate, initial_row_count, log)
        self._resampler = StreamResampler(rate)
        self._windows = windows
        self._processor = processor

    def process_chunk(self, chunk: InputChunk, familiarity: FamiliarityReporter) -> Iterator[Update]:
        chunk = self.replay_filter.drop_replayed(chunk) if self.replay_filter else chunk
        if len(chunk.recording):
            for ordered in self._reorder_buffer.process_chunk(chunk):
                yield from self._resample_and_predict(self._clock.process_chunk(ordered), familiarity)

    def pause(self, familiarity: FamiliarityReporter) -> Iterator[Update]:
        chunks = [chunk for ordered in self._reorder_buffer.flush() for chunk in self._clock.process_chunk(ordered)]
        yield from self._resample_and_predict([*chunks, *self._clock.flush(), None], familiarity)

    def close(self, familiarity: FamiliarityReporter) -> Iterator[Update]:
        yield from self.pause(familiarity)
        if isinstance(self._processor, AnomalyProcessor):
            yield self._processor.close()

    def _resample_and_predict(
        self, chunks: Iterable[Recording | None], familiarity: FamiliarityReporter
    ) -> Iterator[Update]:
        for chunk in chunks:
            for resampled in self._resampler.flush() if chunk is None else self._resampler.process_chunk(chunk):
                update = self._processor.process_chunk(resampled)
                if self._windows and self._windows.last_windows:
                    familiarity.add_windows(self._windows.last_windows, update.windows)
                    self._windows.last_windows = None
                yield update
            if chunk is None:
                yield self._processor.flush()


_CHECKPOINT_CLASSES = (
    *(_RecordingPipeline, ReplayFilter, ReorderBuffer, ClockTracker, StepEstimate, AnomalyProcessor),
    *(StreamResampler, RatioResampler, GridResampler, Recording, TimeAxis, Clock, TimeZone, ReadSettings),
    *EVENT_STATE_CLASSES,
)


class Stream:
    """Incremental predictions of a fitted model on a live signal, in bounded memory.

    Create one with `model.stream()`. It returns the same rows as `tschorus.timeline` does for the whole recording,
    however the samples are split into chunks. A detector of whole recordings follows many machines at once, if an id
    column tells their rows apart.

    Parameters
    ----------
    model : estimator
        A fitted classifier, regressor, anomaly detector or embedder.
    change_cost : float, optional
        For a classifier, the log probability that a change of label must gain. See `tschorus.timeline`.
    unknown : float, optional
        For a classifier, the familiarity below which a window is labelled "unknown".
    sensitivity : float, optional
        For a detector, the divisor of the thresholds of events. See `tschorus.timeline`.
    min_duration : int or str, optional
        For a detector, the length of the shortest event, in steps or as a time such as "2s".
    open_events : bool, default=False
        For a detector, whether each event also gets a row as soon as it is confirmed, with None as its end.
    state : path-like, optional
        For a detector, the file that `save_state` writes. If it exists, the stream continues from it.
    **options : dict
        Options of `model.read`, such as `step`, `pause` and `time`. Set `rate` for samples that have no timestamps
        and are not at the training rate.

    Raises
    ------
    InputError
        If the model cannot stream, or an option does not apply to it.
    """

    def __init__(
        self,
        model: FittedModel,
        *,
        change_cost: float | None = None,
        unknown: float | None = None,
        sensitivity: float | None = None,
        min_duration: int | str | None = None,
        open_events: bool = False,
        state: FilePath | None = None,
        **options: ReadOptionValue,
    ) -> None:
        if model.task is Task.FORECASTING:
            raise InputError(f"A {type(model).__name__} does not predict on windows or steps, so it has no stream.")
        for name in _FILE_OPTIONS:
            if options.get(name) is not None:
                raise InputError(f"`{name}` is for files, and cannot be used with a live stream.")
        layout = model.layout_
        if not has_window_setting(model) and model.task is not Task.ANOMALY_DETECTION:
            options = {"window": model.length_} | options
        self._model = model
        self._settings = build_request_like(None, layout, False, options).settings
        self._change_cost = change_cost
        self._unknown = unknown
        self._scores_steps = model.task is Task.ANOMALY_DETECTION and not self._settings.window
        if model.task is Task.EMBEDDING:
            if any(value is not None for value in (change_cost, unknown, sensitivity, min_duration)):
                raise InputError(
                    "`change_cost`, `unknown`, `sensitivity` and `min_duration` do not apply to an embedder."
                )
        else:
            check_timeline_options(
                model, not self._scores_steps, False, change_cost, unknown, sensitivity, min_duration
            )
        for name, value in (("open_events", open_events), ("state", state)):
            if value and not self._scores_steps:
                raise InputError(f"`{name}` is for anomaly detectors that were fitted without a window.")
        rate = (layout and layout.rate) or self._settings.rate
        self._event_settings = EventSettings.from_options(sensitivity, min_duration, rate, open_events)
        self._table_parser = TableParser(self._settings, layout)
        self._id: Any = None
        self._has_times: bool | None = None
        self._previous_ids: deque[Any] = deque(maxlen=_MAX_PREVIOUS_IDS)
        self._n_samples = 0  # since the id last changed
        self._is_closed = False
        self._log = StreamLog()
        self._familiarity = FamiliarityReporter(model)
        self._state_path = None if state is None else check_output_path(state)
        self._pipelines: dict[Any, _RecordingPipeline] = {}  # in the order of their latest chunks
        self._create_pipeline()  # refuses invalid options before any input is read
        if self._state_path:
            remove_interrupted_writes(self._state_path)
            if self._state_path.exists():
                self._load_state(self._state_path)
        if model.task is Task.REGRESSION:
            for note in model.state_.explain_infinite_intervals():
                self._log.report_note(note)

    def _create_pipeline(self) -> _RecordingPipeline:
        model = self._model
        windows = None if self._scores_steps else _create_windows(model, self._settings, self._log)
        processor: StreamProcessor
        if windows is None:
            processor = AnomalyProcessor(model, self._event_settings)
        elif model.task is Task.CLASSIFICATION:
            processor = ClassifierProcessor(model, windows, self._change_cost, self._unknown)
        elif model.task is Task.EMBEDDING:
            processor = WindowProcessor(model, windows, build_feature_table)
        else:
            processor = WindowProcessor(model, windows)
        pipeline = _RecordingPipeline(model, self._settings, processor, windows, self._log)
        pipeline.replay_filter = ReplayFilter() if self._state_path else None
        return pipeline

    def _create_codec(self) -> CheckpointCodec:
        """Feedback changes neither the channels nor the thresholds, so an adapted detector can continue a state."""
        model, state = self._model, self._model.state_
        shared = {
            "model": model,
            "state": state,
            "calibration": state.calibration,
            "failure_limits": state.failure_limits,
            "event_settings": self._event_settings,
            "log": self._log,
        }
        channels = model.input_.channel_names or model.n_channels_
        signature = repr((channels, state.step_threshold, state.localized_threshold, self._settings))
        return CheckpointCodec(_CHECKPOINT_CLASSES, shared, signature)

    def _load_state(self, path: Path) -> None:
        self._has_times, self._pipelines = self._create_codec().load_value(path)
        for pipeline in self._pipelines.values():
            assert pipeline.replay_filter
            pipeline.replay_filter.resume()
        self._log.report_note(f"Continuing {len(self._pipelines):,} recording(s) from {path}.")

    def save_state(self) -> None:
        """Write the calibration, open events and buffered samples to the `state` file, atomically.

        Call it after handling the events of an update, so that a crash can repeat an event but cannot lose one. To
        stop and continue later, call it instead of `close`.

        Raises
        ------
        InputError
            If the stream was created without `state`.
        """
        if self._state_path is None:
            raise InputError("This stream has no file to write. Create it with `state`.")
        self._create_codec().save_value((self._has_times, self._pipelines), self._state_path)

    def push(self, samples: ArrayLike | Frame, times: ArrayLike | None = None) -> Update:
        """Process the next samples, and return the windows and events that they complete.

        Parameters
        ----------
        samples : array-like of shape (n_channels, n_timepoints) or (n_channels,), or DataFrame
            The next samples, with NaN for missing values. A pandas or Polars frame has one row per sample, and is
            parsed like a file.
        times : array-like of shape (n_timepoints,), optional
            The timestamps of an array, in seconds or as datetime64. The rate and pauses are inferred from them.

        Returns
        -------
        Update
            A named tuple of the completed `windows` and `events`, each a list of rows as dicts.

        Raises
        ------
        InputError
            If `samples` or `times` is invalid, or the stream is closed.
        """
        if not is_frame(samples):
            return self._process_chunks(map(InputChunk, parse_array(samples, times, self._model.n_channels_)))
        if times is not None:
            raise InputError("`times` must be None for a frame, which has its timestamps in a column.")
        if not len(cast("pl.DataFrame", samples)):
            return self._process_chunks([])
        table = replace(build_frame_table(samples), source="frame")
        return self._process_chunks(map(InputChunk, self._table_parser.parse_table(table)))

    def read_text(self, source: BufferedIOBase, name: str = "stdin") -> Iterator[Update]:
        """Read CSV text as it arrives, and yield an update for each batch of lines.

        A malformed line counts as a missing sample, and is logged with its line number.

        Parameters
        ----------
        source : binary file
            A buffered reader, such as `sys.stdin.buffer`.
        name : str, default="stdin"
            The name of the source in messages, and the recording's id if there is no id column.

        Yields
        ------
        Update
            The windows and events that the batch completes.

        Raises
        ------
        InputError
            If the first lines are not a table with the model's channels, or the stream is closed.
        """
        self._log.source = name
        for batch in read_line_batches(source, name, self._settings):
            chunks = self._table_parser.parse_lines(batch, self._log)
            if self._scores_steps:
                yield self._process_chunks(chunks)
            else:  # a refused id must not discard the rows before it
                yield from (self._process_chunks([chunk]) for chunk in chunks)

    def pause(self) -> Update:
        """Mark a pause in the signal. No window spans a pause, and no event but a detector's lasting change.

        Pauses that the timestamps show are detected without this call.

        Returns
        -------
        Update
            The last windows and events before the pause.
        """
        return merge_updates(
            update for pipeline in self._pipelines.values() for update in pipeline.pause(self._familiarity)
        )

    def close(self) -> Update:
        """End the stream, and log the totals of its diagnostics.

        Returns
        -------
        Update
            The last windows and events.
        """
        update = self._close_pipelines(list(self._pipelines))
        if not self._is_closed:
            self._log.report_totals()
            self._familiarity.report_totals()
        self._is_closed = True
        return update

    def _close_pipelines(self, ids: list[Any]) -> Update:
        return merge_updates(update for key in ids for update in self._pipelines.pop(key).close(self._familiarity))

    def _process_chunks(self, chunks: Iterable[InputChunk]) -> Update:
        if self._is_closed:
            raise InputError("This stream is closed. Create another with `model.stream()`.")
        updates = []
        for input_chunk in group_chunks_by_id(chunks) if self._scores_steps else chunks:
            chunk = input_chunk.recording
            self._validate_chunk(chunk)
            if not self._scores_steps and self._id is not None and chunk.id != self._id:
                updates.append(self._close_pipelines([self._id]))
                self._previous_ids.append(self._id)
                self._n_samples = 0
            pipeline = self._pipelines.pop(chunk.id) if chunk.id in self._pipelines else self._create_pipeline()
            self._pipelines[chunk.id] = pipeline
            if len(self._pipelines) > _MAX_MACHINES:
                self._log.count_rows(
                    f"Closed {{:,}} idle recording(s), because a stream follows {_MAX_MACHINES:,} ids."
                )
                updates.append(self._close_pipelines([next(iter(self._pipelines))]))
            self._id = chunk.id
            self._n_samples += len(chunk)
            self._has_times = chunk.times is not None
            if chunk.times is None and self._settings.rate is None and self._model.layout_ and self._model.layout_.rate:
                self._log.report_note(
                    "Where no rate is known, it is taken to be the training rate. Otherwise set `rate`."
                )
            updates += pipeline.process_chunk(input_chunk, self._familiarity)
        return merge_updates(updates)

    def _validate_chunk(self, chunk: Recording) -> None:
        if len(chunk.values) != self._model.n_channels_:
            raise InputError(
                f"The model was fitted on {self._model.n_channels_} channel(s), but {chunk.id} has {len(chunk.values)}."
            )
        if self._has_times not in (None, chunk.times is not None):
            raise InputError(
                "Some samples of this stream have timestamps, and others do not. Pass `times` for all or none."
            )
        if self._scores_steps:
            return
        if chunk.id != self._id and self._n_samples == 1 and not self._previous_ids:
            raise InputError(
                f"The id changes from {self._id} to {chunk.id} after one row. If its column is a row index, omit it. "
                "If it identifies devices, use one stream per device."
            )
        if chunk.id != self._id and chunk.id in self._previous_ids:
            raise InputError(
                f"The recording {chunk.id} reappears after {self._id}. A stream processes one recording at a time, "
                "so use one stream per device."
            )
