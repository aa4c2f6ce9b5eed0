"""The background work of the page: change points, embeddings and their map once, and a refit after each edit."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from tschorus.errors import OUT_OF_MEMORY_MESSAGE, InputError, is_out_of_memory
from tschorus.labelling.app.labels import Labels
from tschorus.labelling.app.learner import Fit, fit_proposals
from tschorus.labelling.app.runs import Runs
from tschorus.labelling.app.source import Source
from tschorus.labelling.segmentation import find_change_points
from tschorus.models.embedder.estimator import Embedder

_logger = logging.getLogger(__name__)
_EMBEDDING_BATCH_SIZE = 512
_MAX_MAP_POINTS = 1500
_MAX_PERPLEXITY = 30


def _find_segment_runs(source: Source) -> Runs:
    """Return the proposed segments, numbered in order. Cases that are labelled whole are one segment each."""
    if not source.is_windowed:
        return Runs.from_intervals(source.boundaries[:-1], source.boundaries[1:], np.arange(len(source.tracks)))
    starts = []
    for track in source.tracks:
        recording = track.recording
        for start, end in recording.segments:
            steps = find_change_points(recording.values[:, start:end], recording.rate)[0]
            starts += [track.offset + start + step for step in (0, *steps)]
    return Runs.from_intervals(starts, [*starts[1:], source.boundaries[-1]], np.arange(len(starts)))


def _compute_map(embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample of the cases, and their t-SNE coordinates."""
    from sklearn.manifold import TSNE

    rows = np.sort(np.random.default_rng(0).permutation(len(embeddings))[:_MAX_MAP_POINTS])
    sample = embeddings[rows]
    if min(sample.shape) < 4 or not np.ptp(sample, axis=0).any():
        return rows, np.column_stack([np.arange(len(rows)), np.zeros(len(rows))])
    perplexity = min(_MAX_PERPLEXITY, (len(rows) - 1) / 3)
    return rows, TSNE(perplexity=perplexity, max_iter=500, angle=0.8, random_state=0).fit_transform(sample)


class Analysis:
    """Each result attribute is replaced as a whole, so readers need no lock. `embeddings` may be precomputed."""

    def __init__(self, source: Source, labels: Labels, embeddings: np.ndarray | None = None) -> None:
        self.segments = Runs.from_intervals()
        self.embeddings = embeddings
        self.map: tuple[np.ndarray, np.ndarray] | None = None
        self.versioned_fit: tuple[int, Fit | None] = (0, None)
        self.stage: str | None = "Finding segments"  # None when the work that is done once has finished
        self.error: str | None = None
        self._source = source
        self._labels = labels
        self._is_closed = False
        self._condition = threading.Condition()
        self._threads = [
            threading.Thread(target=self._run_guarded, args=[task], daemon=True)
            for task in (self._prepare, self._refit_continuously)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_fit_current(self) -> bool:
        fit, labels = self.versioned_fit[1], self._labels
        return fit is not None and (fit.labels.classes, fit.labels.user) == (labels.classes, labels.user)

    def set_labels(self, labels: Labels) -> None:
        """Request a refit. Edits that arrive during a refit are combined into the next one."""
        with self._condition:
            self._labels = labels
            self._condition.notify_all()

    def wait_until_idle(self, timeout: float | None = None) -> bool:
        """Return whether all work has finished or failed within `timeout` seconds."""
        with self._condition:
            return self._condition.wait_for(
                lambda: self.error is not None or (self.stage is None and self.is_fit_current), timeout
            )

    def close(self) -> None:
        """Stop after the current step. Native code that runs during interpreter shutdown could crash."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def _notify(self) -> None:
        with self._condition:
            self._condition.notify_all()

    def _run_guarded(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self.error = OUT_OF_MEMORY_MESSAGE if is_out_of_memory(error) else str(error) or repr(error)
            _logger.error("The model has stopped: %s", self.error, exc_info=not isinstance(error, InputError))
        self._notify()

    def _prepare(self) -> None:
        self.segments = _find_segment_runs(self._source)
        if self.embeddings is None:
            cases = self._source.cases
            self.stage = "Computing embeddings"
            embedder = Embedder().fit(cases)
            batches = []
            for start in range(0, len(cases), _EMBEDDING_BATCH_SIZE):
                if self._is_closed:
                    return
                self.stage = f"Computing embeddings: {start / len(cases):.0%}"
                batches.append(embedder.compute_embeddings(cases[start : start + _EMBEDDING_BATCH_SIZE]))
            self.embeddings = np.concatenate(batches)
            self._notify()
        self.stage = "Computing the map"
        if not self._is_closed:
            self.map = _compute_map(self.embeddings)
        self.stage = None

    def _refit_continuously(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._is_closed or (self.embeddings is not None and not self.is_fit_current)
                )
            if self._is_closed or self.embeddings is None:
                return
            self.versioned_fit = (self.versioned_fit[0] + 1, fit_proposals(self._source, self.embeddings, self._labels))
            self._notify()
