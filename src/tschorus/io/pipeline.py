"""The reading pipeline, from a source to a `Dataset`.

    discovery   find the files, and group them by recording
    loading     per table: parse it, assign column roles, and build each sensor's time axis
    assembly    drop metadata columns, join sensors, apply labels and groups, unify channels and rates, cut windows

Stages only read the request's settings. What they infer is collected in `InferredOptions`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tschorus._utils import limits
from tschorus.data.columns import format_list, normalize_name
from tschorus.data.dataset import Dataset, is_same_rate
from tschorus.data.recordings import Recording, SensorRecording
from tschorus.data.resampling import compute_median_rate, resample_recording, resample_recordings
from tschorus.data.settings import Layout, ReadSettings, SourceOptions, count_span_samples
from tschorus.data.units import match_channel
from tschorus.errors import InputError
from tschorus.io.assembly import sensors
from tschorus.io.assembly.alignment import apply_start_times, join_sensors
from tschorus.io.assembly.channels import check_channel_order, unify_channels
from tschorus.io.assembly.cross_rate_copies import as_label_source, find_cross_rate_copies
from tschorus.io.assembly.groups import infer_groups
from tschorus.io.assembly.label_columns import find_group_columns
from tschorus.io.assembly.label_conflicts import unify_label_spellings
from tschorus.io.assembly.label_sources import (
    LabelDirectory,
    LabelSource,
    LabelTableSource,
    LabelVector,
    open_label_source,
)
from tschorus.io.assembly.label_tables import LabelContext, apply_label_directory, apply_label_table
from tschorus.io.assembly.parallel_files import read_parallel_files
from tschorus.io.assembly.units import convert_units
from tschorus.io.assembly.windowing import build_dataset
from tschorus.io.case_files import convert_to_recordings, mask_missing_values, read_case_file
from tschorus.io.discovery.file_groups import FileGroup, group_files
from tschorus.io.discovery.files import DiscoveredFiles, as_list, discover_files
from tschorus.io.formats.frames import build_frame_table, is_frame
from tschorus.io.loading import (
    LoadedTable,
    LoadOptions,
    TableSummary,
    build_no_channels_error,
    describe_tables,
    load_file_group,
    load_table,
)
from tschorus.io.schema.metadata_columns import drop_metadata_columns
from tschorus.io.time.sampling_rate import convert_to_dates, may_have_finer_unit
from tschorus.progress import track_progress


@dataclass(frozen=True)
class ReadRequest(SourceOptions):
    """The input of the pipeline: a source, its options, and the requirements of the caller."""

    source: Any
    settings: ReadSettings
    layout: Layout | None = None  # of the fitted model for which the data is read
    keep_unlabelled: bool = False
    keep_dropouts: bool = False  # for a detector: keep recordings without values, and spans that one sensor lacks
    requires_common_rate: bool = False  # also for whole recordings, which may otherwise keep their source rates

    @property
    def table_settings(self) -> ReadSettings:
        """The settings for data tables. If there is a label table, `label` names a column of that table."""
        return self.settings if self.labels is None else replace(self.settings, label=None)

    @cached_property
    def _requested_keys(self) -> set[str]:
        return set(map(normalize_name, self.settings.channels or ()))

    def is_requested(self, channel: str) -> bool:
        """Return whether `settings.channels` names `channel`, with or without its sensor prefix."""
        return not self._requested_keys.isdisjoint(map(normalize_name, (channel, channel.partition(".")[2])))


@dataclass(frozen=True)
class InferredOptions:
    """The values that the stages inferred. A model stores them with the given options, to read new files alike."""

    form: str | None = None
    sensor: str | None = None
    sensors: tuple[str, ...] | None = None
    group: str | None = None


@dataclass(frozen=True)
class PipelineState[R: (SensorRecording, Recording)]:
    """The recordings between two assembly stages, and what is known about them."""

    request: ReadRequest
    recordings: list[R]
    inferred: InferredOptions = field(default_factory=InferredOptions)
    tables: list[TableSummary] = field(default_factory=list)
    metadata_columns: dict[str, str] = field(default_factory=dict)  # the reason for each dropped channel
    notes: list[str] = field(default_factory=list)
    rate: float | None = None
    label_source: LabelSource | None = None
    sensor_parts: list[list[SensorRecording]] | None = None  # of each joined recording, until the next stage

    @property
    def resolved_settings(self) -> ReadSettings:
        """The request's settings, completed with the inferred options."""
        settings = self.request.settings
        return replace(
            settings,
            form=self.inferred.form or settings.form,
            sensor=settings.sensor or self.inferred.sensor,
            sensors=self.inferred.sensors,
            group=self.inferred.group or settings.group,
        )

    def advance[T: (SensorRecording, Recording)](
        self, recordings: list[T], notes: Iterable[str] = (), **inferred: Any
    ) -> PipelineState[T]:
        """Return the next state, with new `recordings`, further `notes` and further inferred options."""
        return PipelineState(
            self.request,
            recordings,
            replace(self.inferred, **inferred),
            self.tables,
            self.metadata_columns,
            [*self.notes, *notes],
            self.rate,
            self.label_source,
        )


@dataclass
class ReadResult:
    """The output of the pipeline: a dataset or an error, and the intermediate results that were reached."""

    request: ReadRequest
    discovered: DiscoveredFiles | None = None
    tables: list[LoadedTable] = field(default_factory=list)
    state: PipelineState[Any] | None = None  # after the last completed assembly stage
    dataset: Dataset | None = None
    error: InputError | None = None

    @property
    def recordings(self) -> list[Recording] | list[SensorRecording]:
        """The recordings after the last completed stage."""
        if self.state:
            return self.state.recordings
        return [recording for table in self.tables for recording in table.recordings]

    def get_dataset(self) -> Dataset:
        """Return the dataset, or raise the error that stopped the pipeline."""
        if self.error:
            raise self.error
        assert self.dataset is not None
        return self.dataset


def _find_source_files(request: ReadRequest) -> DiscoveredFiles:
    return discover_files(request.source, request.settings, request.include, request.exclude, request.labels)


def plan_file_groups(request: ReadRequest) -> tuple[DiscoveredFiles, list[FileGroup]]:
    """Run only the discovery stage, for a caller that reads one recording at a time."""
    discovered = _find_source_files(request)
    return discovered, group_files(discovered, request.table_settings)


def _load_file_groups(file_groups: list[FileGroup], options: LoadOptions) -> Iterator[LoadedTable]:
    limits.INPUT_BYTES.check(sum(file.size for group in file_groups for file, _ in group.files), "The files")
    with track_progress("Reading files", len(file_groups)) as advance:
        for file_group in file_groups:
            for table in load_file_group(file_group, options):
                # The first table sets the form of the others. A fitted model reads each file independently.
                if options.default_form is None and table.summary.form != "lists" and not options.is_lenient:
                    options = replace(options, default_form=table.summary.form)
                yield table
            advance(1)


def _collect_recordings(tables: list[LoadedTable], request: ReadRequest) -> PipelineState[SensorRecording]:
    summaries = list(dict.fromkeys(table.summary for table in tables))
    recordings = [recording for table in tables for recording in table.recordings]
    if not recordings:
        raise build_no_channels_error("The data", request.settings)
    if len({summary.form for summary in summaries} - {"lists"}) > 1:
        raise InputError("Some files have a row per timestep and others a row per case. Choose one with `form`.")
    restarted_ids = list(dict.fromkeys(recording.id for recording in recordings if recording.clock_run))
    notes = [f"Time starts again in {format_list(restarted_ids)}; no window spans a restart."] if restarted_ids else []
    first = summaries[0]
    inferred = InferredOptions(form=None if first.form == "lists" else first.form, sensor=first.roles.sensor)
    return PipelineState(request, recordings, inferred, summaries, notes=notes)


def _drop_slow_sensors(state: PipelineState[SensorRecording]) -> PipelineState[SensorRecording]:
    request = state.request
    if request.layout is not None:
        return state
    return state.advance(*sensors.drop_slow_sensors(state.recordings, request.is_requested, request.settings))


def _drop_metadata_columns[R: (SensorRecording, Recording)](
    state: PipelineState[R], label_tolerance: int = 0
) -> PipelineState[R]:
    """Some tests compare a channel with the labels, so a stage that adds labels calls this again."""
    request = state.request
    if state.resolved_settings.form != "long":  # in other forms, the layout identifies the signal columns
        return state
    batches = defaultdict(list)
    for recording in state.recordings:  # for a fitted model, each file is tested independently
        batches[recording.path if request.layout else None].append(recording)
    results = [drop_metadata_columns(batch, request.is_requested, label_tolerance) for batch in batches.values()]
    recordings = [recording for batch, _ in results for recording in batch]
    reasons = {name: reason for _, batch_reasons in results for name, reason in batch_reasons.items()}
    return replace(state, recordings=recordings, metadata_columns=state.metadata_columns | reasons)


def _drop_cross_rate_copies(
    state: PipelineState[Recording],
    part_lists: list[list[SensorRecording]],
    label_sources: list[SensorRecording | None],
) -> PipelineState[Recording]:
    if state.request.layout is not None:  # a fitted model selects its channels by name
        return state
    reasons = find_cross_rate_copies(part_lists, label_sources, state.request.is_requested)
    kept_lists = [[name for name in recording.channels if name not in reasons] for recording in state.recordings]
    if not all(kept_lists):
        return state
    recordings = [recording.select_channels(kept) for recording, kept in zip(state.recordings, kept_lists, strict=True)]
    return replace(state, recordings=recordings, metadata_columns=state.metadata_columns | reasons)


def _join_sensors(state: PipelineState[SensorRecording]) -> PipelineState[Recording]:
    request = state.request
    part_lists = list(map(apply_start_times, sensors.group_by_recording(state.recordings)))
    sensors.check_sensors_complete(part_lists, request.settings)
    rate = request.layout.rate if request.layout else request.settings.rate
    recordings = [convert_to_dates(join_sensors(parts, rate, request.keep_dropouts)) for parts in part_lists]
    notes = []
    if len(part_lists) < len(state.recordings):
        notes.append(sensors.describe_join(part_lists, recordings))
    elif state.resolved_settings.sensor is None:
        notes += sensors.describe_unjoined_files(recordings, request.settings)
    joined = state.advance(recordings, notes, sensors=sensors.list_sensor_names(state.recordings) or None)
    has_new_labels = any(len({part.labels is None for part in parts}) > 1 for parts in part_lists)
    if _has_pending_labels(state.label_source) and len(part_lists) < len(state.recordings):
        joined = replace(joined, sensor_parts=part_lists)
    if not has_new_labels:
        return joined
    labelled_parts = [[part for part in parts if part.labels] for parts in part_lists]
    label_sources = [max(parts, key=len, default=None) for parts in labelled_parts]
    return _drop_metadata_columns(_drop_cross_rate_copies(joined, part_lists, label_sources), label_tolerance=1)


def _has_pending_labels(source: LabelSource | None) -> bool:
    return source is not None and not (isinstance(source, LabelVector) and source.is_applied)


def _apply_labels(state: PipelineState[Recording]) -> PipelineState[Recording]:
    request, source = state.request, state.label_source
    if source is None or not _has_pending_labels(source):
        return state
    if isinstance(source, LabelVector):
        recordings = source.assign_to_recordings(state.recordings, as_list(request.source))
        note = f"The labels were assigned in this order: {format_list([recording.id for recording in recordings])}."
        return _drop_metadata_columns(state.advance(recordings, [note]))
    is_one_of_many = isinstance(request.source, FileGroup) and request.source.is_one_of_many
    context = LabelContext(
        has_several_recordings=is_one_of_many or len({recording.id for recording in state.recordings}) > 1,
        assigns_groups=request.layout is None or not request.keep_unlabelled,
        data_group_column=next((table.roles.group for table in state.tables if table.roles.group), None),
    )
    if isinstance(source, LabelDirectory):
        result = apply_label_directory(source, state.recordings, request.settings, context)
    else:
        result = apply_label_table(source, state.recordings, request.settings, context)
    labelled = state.advance(result.recordings, result.notes, group=request.settings.group or result.group_column)
    if state.sensor_parts:
        part_lists = [list(map(convert_to_dates, parts)) for parts in state.sensor_parts]
        labelled = _drop_cross_rate_copies(labelled, part_lists, list(map(as_label_source, result.unsplit_recordings)))
    return _drop_metadata_columns(labelled, label_tolerance=1)


def _infer_groups(state: PipelineState[Recording]) -> PipelineState[Recording]:
    if state.request.layout is not None:
        return state
    recordings, column = infer_groups(state.recordings)
    if column is None:
        return state
    note = f"The column {column} appears to identify subjects or machines, so it gives the groups."
    return state.advance(recordings, [note], group=column)


def _match_labels(state: PipelineState[Recording]) -> PipelineState[Recording]:
    return state.advance(unify_label_spellings(state.recordings))


def _match_channels(state: PipelineState[Recording]) -> PipelineState[Recording]:
    request = state.request
    # In wide form without a sensor column, `channels` selects timestep columns, which loading has applied.
    selects_steps = state.resolved_settings.form == "wide" and not any(table.roles.sensor for table in state.tables)
    requested = None if selects_steps else request.settings.channels
    if request.layout and not request.layout.channels and not requested:
        check_channel_order(state.recordings)
    return state.advance(unify_channels(state.recordings, requested))


def _match_units(state: PipelineState[Recording]) -> PipelineState[Recording]:
    layout = state.request.layout
    if layout is None:
        return state.advance(*convert_units(state.recordings, None))
    if not layout.units:  # for a fitted model, no file determines the units of another
        if len({recording.units for recording in state.recordings}) == 1:
            return state
        return state.advance([replace(recording, units=()) for recording in state.recordings])
    unit_by_channel = dict(zip(layout.channels or (), layout.units, strict=False))
    channels = state.recordings[0].channels
    units = tuple(unit_by_channel.get(match_channel(name, unit_by_channel) or "") for name in channels)
    return state.advance(*convert_units(state.recordings, units)) if any(units) else state


def _keep_source_rates(state: PipelineState[Recording]) -> PipelineState[Recording]:
    """For a model without a training rate, no recording is resampled to the rate of another."""
    recordings = [
        resample_recording(recording, recording.rate) if recording.max_rate and recording.rate else recording
        for recording in state.recordings
    ]
    rates = {recording.rate for recording in recordings}
    for option in ("window", "step"):
        span = getattr(state.request.settings, option)
        if span is not None and len({count_span_samples(span, rate, option) for rate in rates}) > 1:
            raise InputError(
                f"`{option}={span!r}` is a different number of samples in different files, and the model has no "
                "training rate. Give the rate to resample to with `rate`."
            )
    median_rate = compute_median_rate(recordings)
    has_common_rate = median_rate and all(rate and is_same_rate(rate, median_rate) for rate in rates)
    return replace(state, recordings=recordings, rate=median_rate if has_common_rate else None)


def _check_time_units(request: ReadRequest, recordings: list[Recording], rate: float) -> None:
    """Raise `InputError` if a recording's rate suggests that its milliseconds were read as seconds."""
    if request.settings.time_unit:
        return
    if request.layout is None and request.settings.rate is None:  # the median may be the wrong rate
        rate = max(recording.rate or 0 for recording in recordings)
    for recording in recordings:
        if may_have_finer_unit(recording.time_axis, rate):
            raise InputError(
                f"The times of {recording.id} give {recording.rate:.4g} Hz where {rate:.4g} Hz is expected, so they "
                f"may not be {recording.clock}. Give their unit with `time_unit`, or in the column's name, as time_ms."
            )


def _match_rates(state: PipelineState[Recording]) -> PipelineState[Recording]:
    request = state.request
    recordings = state.recordings
    training_rate = request.layout.rate if request.layout else None
    requested_rate = training_rate or request.settings.rate
    if request.layout and not requested_rate:
        return _keep_source_rates(state)
    rate = requested_rate or compute_median_rate(recordings)
    if rate is None:
        return state
    needs_common_rate = (
        requested_rate
        or request.requires_common_rate
        or request.settings.window is not None
        or all(recording.time_axis.rate_is_stated or recording.times is None for recording in recordings)
    )
    have_same_rate = all(is_same_rate(recording.rate or rate, rate) for recording in recordings)
    if not needs_common_rate and not have_same_rate:
        return state  # whole recordings keep their measured rates
    rate_name = "the training rate" if training_rate else "the given rate" if requested_rate else "the median rate"
    _check_time_units(request, recordings, rate)
    resampled, notes = resample_recordings(recordings, rate, rate_name)
    if training_rate and any(recording.rate is None for recording in recordings):
        notes.insert(0, "Where no rate is known, it is taken to be the training rate. If it is not, give `rate`.")
    return replace(state.advance(resampled, notes), rate=rate)


_ASSEMBLY_STAGES: tuple[Callable[[PipelineState[Any]], PipelineState[Any]], ...] = (
    _drop_slow_sensors,
    _drop_metadata_columns,
    _join_sensors,
    _apply_labels,
    _infer_groups,
    _match_labels,
    _match_channels,
    _match_units,
    _match_rates,
)


def _describe_cases(data: Dataset) -> list[str]:
    spellings = defaultdict(list)
    for label in sorted(map(str, set(() if data.y is None or data.settings.target else data.y.tolist()))):
        spellings[label.casefold()].append(label)
    spelling_notes = [
        f"The labels {format_list(variants)} differ only in letter case, and are separate classes."
        for variants in spellings.values()
        if len(variants) > 1
    ]
    rate_notes = [f"Sampling rate: {data.rate:.4g} Hz."] if data.rate else []
    return [*rate_notes, *data.notes, *spelling_notes]


def _load_source(result: ReadResult, label_source: LabelSource | None) -> Dataset | None:
    """Set `result.discovered` and fill `result.tables`. If the source is a case file, return its cases instead."""
    request = result.request
    has_table_group = isinstance(label_source, LabelTableSource) and bool(
        request.settings.group
        and ("group" in label_source.mapping or find_group_columns(label_source.table, request.settings))
    )
    attach_labels = label_source.attach_to_rows if isinstance(label_source, LabelVector) else None
    options = LoadOptions(
        request.table_settings,
        request.layout is not None,
        is_group_optional=has_table_group,
        allows_restarts=request.keep_dropouts or request.requires_common_rate,
    )
    if is_frame(request.source):
        options = replace(options, prepare_table=attach_labels)
        table = load_table(build_frame_table(request.source), FileGroup("frame", (), is_one_of_many=False), options)
        result.tables += [table] if table else []
        return None
    if isinstance(request.source, FileGroup):
        file_groups = [request.source]
    else:
        result.discovered = _find_source_files(request)
        case_file_settings = replace(options.settings, group=None) if has_table_group else options.settings
        cases = read_case_file(result.discovered, case_file_settings, request.split, options.is_lenient)
        if cases is None and isinstance(label_source, LabelVector | None):
            model_channels = request.layout.channels if request.layout else None
            cases = read_parallel_files(result.discovered, request.settings, request.labels, model_channels)
            if cases is not None and label_source is not None:
                label_source.is_applied = True
        if cases is not None:
            return mask_missing_values(cases, request.settings)
        file_groups = group_files(result.discovered, options.settings)
        if len(result.discovered.files) == 1:
            options = replace(options, prepare_table=attach_labels)
    for table in _load_file_groups(file_groups, options):
        result.tables.append(table)  # one at a time, so that an error leaves the earlier tables in the result
    return None


def _run_stages(result: ReadResult, keep_tables: bool) -> Dataset:
    request = result.request
    label_source = open_label_source(request.labels, request.label_columns, request.settings, request.source)
    cases = _load_source(result, label_source)
    if cases is None:
        state: PipelineState[Any] = _collect_recordings(result.tables, request)
    elif request.settings.window is None and not _has_pending_labels(label_source):
        return cases
    else:
        state = PipelineState(request, convert_to_recordings(cases, request.settings), notes=cases.notes)
    if not keep_tables:
        result.tables.clear()
    state = replace(state, label_source=label_source)
    for stage in _ASSEMBLY_STAGES:
        result.state = state = stage(state)

    data = build_dataset(
        state.recordings, state.resolved_settings, state.rate, request.keep_unlabelled, request.keep_dropouts
    )
    notes = [
        *(result.discovered.notes if result.discovered else ()),
        *describe_tables(state.tables, state.metadata_columns, request.settings),
        *state.notes,
        *_describe_cases(data),
    ]
    return replace(data, notes=notes)


def run_pipeline(request: ReadRequest, *, keep_tables: bool = False) -> ReadResult:
    """Run all stages. An `InputError` is returned in the result, together with what was read before it.

    Unless `keep_tables` is true, `ReadResult.tables` is emptied after loading, so that later stages can free it.
    """
    result = ReadResult(request)
    try:
        result.dataset = _run_stages(result, keep_tables)
    except InputError as error:
        result.error = error
    return result
