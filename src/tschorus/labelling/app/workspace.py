"""The operations of the page, on one set of recordings and one label table. Results are JSON values.

An edit is applied to the server's current labels, and is on disk before it is acknowledged. Tabs hold no labels.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import Field, FiniteFloat

from tschorus.data.columns import MISSING
from tschorus.errors import InputError
from tschorus.labelling.app import views
from tschorus.labelling.app.analysis import Analysis
from tschorus.labelling.app.labels import Labels
from tschorus.labelling.app.learner import find_suspect_spans
from tschorus.labelling.app.runs import Runs
from tschorus.labelling.app.source import Source
from tschorus.labelling.app.table import check_round_trip, read_labels, write_labels
from tschorus.labelling.cases import CaseSpans
from tschorus.labelling.search import rank_similar_cases
from tschorus.labelling.selection import select_cases
from tschorus.models.default.estimators import Classifier

_MAX_UNDO_STEPS = 200
_RESULT_COUNT = 20

type Json = dict[str, Any]


class Workspace:
    """Holds an exclusive lock on `output` until `close`. An existing table is continued, and else the data's labels."""

    def __init__(self, source: Source, output: Path, model_output: Path, embeddings: np.ndarray | None = None) -> None:
        self._source = source
        self._output = output
        self._model_output = model_output
        self._spans = CaseSpans(source.case_starts, source.case_ends)
        self._edit_lock = threading.Lock()
        self._undo_stack: deque[Labels] = deque(maxlen=_MAX_UNDO_STEPS)
        self._redo_stack: deque[Labels] = deque()
        self._revision = 0
        check_round_trip(source)
        real_path = output.resolve()
        self._file_lock = FileLock(real_path.with_name(f".{real_path.name}.lock"), blocking=False, thread_local=False)
        try:
            self._file_lock.acquire()
        except Timeout:
            raise InputError(f"Another `tschorus label` is writing {output}. Use its page, or stop it.") from None
        try:
            self._signature = self._get_signature()
            if output.exists():
                self._labels = read_labels(source, output)
            else:
                self._labels = Labels.from_recordings([track.recording for track in source.tracks])
        except BaseException:
            self._file_lock.release()
            raise
        self.analysis = Analysis(source, self._labels, embeddings)

    def close(self) -> None:
        self.analysis.close()
        self._file_lock.release()

    def _get_signature(self) -> tuple[int, int] | None:
        status = self._output.stat() if self._output.exists() else None
        return None if status is None else (status.st_mtime_ns, status.st_size)

    def _publish(self, labels: Labels) -> None:
        self._labels = labels
        self._revision += 1
        self.analysis.set_labels(labels)

    def _reload_if_changed(self) -> None:
        """Adopt the changes of another program, such as an editor, so that the next save keeps them."""
        signature = self._get_signature()
        if signature not in (None, self._signature):
            labels = read_labels(self._source, self._output, self._labels.classes)
            self._undo_stack.append(self._labels)
            self._redo_stack.clear()
            self._signature = signature
            self._publish(labels)

    def _save(self, labels: Labels) -> None:
        write_labels(labels, self._source, self._output)
        self._signature = self._get_signature()
        self._publish(labels)

    def _edit(self, function: Callable[[Labels], Labels]) -> Json:
        with self._edit_lock:
            self._reload_if_changed()
            previous = self._labels
            if (labels := function(previous)) != previous:
                self._save(labels)
                self._undo_stack.append(previous)
                self._redo_stack.clear()
        return self.get_state()

    def _restore(self, source_stack: deque[Labels], target_stack: deque[Labels]) -> Json:
        with self._edit_lock:
            self._reload_if_changed()
            if source_stack:
                previous = self._labels
                self._save(source_stack[-1])
                source_stack.pop()
                target_stack.append(previous)
        return self.get_state()

    def _find_selection(self, recording: int, start: float, end: float) -> tuple[int, int]:
        track = self._source.get_track(recording)
        if not self._source.is_windowed:
            return track.offset, track.end
        rows = track.snap_rows(np.array(track.find_positions(start, end)) - track.offset)
        first, last = (track.offset + rows).tolist()
        if first >= last:
            raise InputError("The selection has no samples.")
        return first, last

    def _require_embeddings(self) -> np.ndarray:
        if self.analysis.embeddings is None:
            raise InputError(self.analysis.error or "The embeddings are not ready yet. You can label meanwhile.")
        return self.analysis.embeddings

    def _describe_case(self, row: int) -> Json:
        return self._source.describe_span(self._source.case_starts[row], self._source.case_ends[row])

    def get_overview(self) -> Json:
        """Return what does not change while the server runs."""
        cases = self._source.cases
        recording = self._source.tracks[0].recording
        names = recording.channels or [f"channel {index}" for index in range(len(recording.values))]
        units = recording.units or [None] * len(names)
        return {
            "recordings": [views.describe_track(track) for track in self._source.tracks],
            "channels": [
                f"{name} ({unit})" if unit and not name.endswith(("]", ")")) else name
                for name, unit in zip(names, units, strict=True)
            ],
            "rate": cases.rate,
            "is_windowed": self._source.is_windowed,
            "output": str(self._output),
            "model_output": str(self._model_output),
        }

    def get_state(self) -> Json:
        """Return the classes and the progress. A tab redraws when `version` changes."""
        analysis = self.analysis
        revision, labels = self._revision, self._labels
        is_fit_current = analysis.is_fit_current
        fit_version, fit = analysis.versioned_fit
        codes = labels.user.list_intervals(self._source.boundaries)[2]
        counts = np.bincount(codes, minlength=len(labels.classes)).tolist()
        return {
            "version": [revision, fit_version, len(analysis.segments.starts), analysis.map is not None],
            "classes": [{"name": name, "count": count} for name, count in zip(labels.classes, counts, strict=True)],
            "can_undo": bool(self._undo_stack),
            "can_redo": bool(self._redo_stack),
            "activity": analysis.error or analysis.stage or (None if is_fit_current else "Refitting"),
            "score": fit.score if fit else None,
            "message": fit.message if fit else "",
            "model_exists": self._model_output.exists(),
        }

    def get_view(
        self,
        recording: int,
        start: FiniteFloat,
        end: FiniteFloat,
        width: Annotated[int, Field(ge=1, le=4096)],
        spectrogram_channel: int | None = None,
    ) -> Json:
        """Return the signals and the intervals whose x is in `[start, end)`, for a plot of `width` pixels."""
        track = self._source.get_track(recording)
        if not start < end or spectrogram_channel not in (None, *range(len(track.recording.values))):
            raise InputError("A view needs a start before its end, and an existing channel.")
        labels = self._labels
        fit_version, fit = self.analysis.versioned_fit
        has_proposals = fit is not None and fit.labels.classes == labels.classes
        layers = {
            "user": labels.user,
            "accepted": labels.accepted,
            "proposals": fit.proposals if fit and has_proposals else Runs.from_intervals(),
            "segments": self.analysis.segments,
        }
        spectrogram = None
        if spectrogram_channel is not None:
            spectrogram = views.compute_spectrogram(track, spectrogram_channel, start, end)
        return {
            **views.compute_traces(track, start, end, width),
            **{name: views.list_visible_intervals(runs, track, start, end, width) for name, runs in layers.items()},
            "spectrogram": spectrogram,
            "fit_version": fit_version,
        }

    def get_map(self) -> Json:
        """Return the map's points, each with its span, its label and its predicted class."""
        if self.analysis.map is None:
            return {"points": []}
        rows, coordinates = self.analysis.map
        labels, fit = self._labels, self.analysis.versioned_fit[1]
        codes = labels.user.get_values((self._source.case_starts[rows] + self._source.case_ends[rows]) // 2)
        predictions = fit.predictions[rows] if fit and fit.labels.classes == labels.classes else [MISSING] * len(rows)
        points = [
            {**self._describe_case(row), "x": x, "y": y, "label": int(code), "prediction": int(prediction)}
            for row, (x, y), code, prediction in zip(rows, coordinates.tolist(), codes, predictions, strict=True)
        ]
        return {"points": points}

    def add_class(self, name: str) -> Json:
        return self._edit(lambda labels: labels.add_class(name))

    def rename_class(self, name: str, new_name: str) -> Json:
        return self._edit(lambda labels: labels.rename_class(name, new_name))

    def set_label(self, recording: int, start: FiniteFloat, end: FiniteFloat, name: str | None) -> Json:
        """Label the selection as the class `name`, or with None remove its labels."""
        first, last = self._find_selection(recording, start, end)
        return self._edit(lambda labels: labels.assign(first, last, name))

    def accept_proposals(self, recording: int, start: FiniteFloat, end: FiniteFloat, fit_version: int) -> Json:
        """Accept the proposals in the selection, if they are still those of `fit_version`, which the user saw."""
        first, last = self._find_selection(recording, start, end)

        def accept(labels: Labels) -> Labels:
            version, fit = self.analysis.versioned_fit
            if fit is None or not len(fit.proposals.restrict(first, last).list_intervals()[0]):
                raise InputError("There are no proposals in the selection.")
            if version != fit_version or fit.labels.classes != labels.classes:
                raise InputError("The proposals have just changed. Check them, and accept again.")
            return labels.accept(self._source.snap_runs(fit.proposals.restrict(first, last)))

        return self._edit(accept)

    def undo_edit(self) -> Json:
        return self._restore(self._undo_stack, self._redo_stack)

    def redo_edit(self) -> Json:
        return self._restore(self._redo_stack, self._undo_stack)

    def suggest_cases(self) -> Json:
        """Return the cases that are most useful to label next."""
        codes = self._source.compute_case_values(self._labels.user)
        rows = select_cases(self._require_embeddings(), codes, _RESULT_COUNT, self._spans)
        return {"spans": [self._describe_case(row) for row in rows]}

    def find_similar(self, recording: int, start: FiniteFloat, end: FiniteFloat) -> Json:
        """Return the cases nearest to the selection, among those that the user has not labelled."""
        embeddings = self._require_embeddings()
        query = self._source.find_cases(*self._find_selection(recording, start, end))
        if not len(query):
            raise InputError("The selection overlaps no window.")
        excluded = np.union1d(query, np.flatnonzero(self._source.compute_case_values(self._labels.user) != MISSING))
        rows, similarities = rank_similar_cases(embeddings, embeddings[query], _RESULT_COUNT, self._spans, excluded)
        spans = [
            {**self._describe_case(row), "note": f"similarity {similarity:.2f}"}
            for row, similarity in zip(rows, similarities, strict=True)
        ]
        return {"spans": spans}

    def find_suspects(self) -> Json:
        """Return the user's intervals that held-out evidence contradicts, most suspect first."""
        return {"spans": find_suspect_spans(self._source, self._require_embeddings(), self._labels)}

    def save_model(self, overwrite: bool = False) -> Json:
        """Fit the default classifier to all labels, including accepted proposals, as `tschorus fit` does."""
        if self._model_output.exists() and not overwrite:
            raise InputError(f"{self._model_output} exists, and was not replaced.")
        labels = self._labels
        codes = self._source.compute_case_values(labels.combined)
        rows = np.flatnonzero(codes != MISSING)
        if len(np.unique(codes[rows])) < 2:
            raise InputError("Label two classes before saving a model.")
        model = Classifier().fit(replace(self._source.cases[rows], y=np.array(labels.classes)[codes[rows]]))
        model.save(self._model_output)
        return {"message": f"Wrote {self._model_output}: {len(model.classes_)} classes, fitted on {len(rows):,} cases."}
