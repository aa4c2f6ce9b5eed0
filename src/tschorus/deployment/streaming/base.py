"""The types that the stages of a stream share: chunks of a recording go in, and result rows come out."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from tschorus.data.recordings import Recording

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_REPORTS = 10
_REPEATED_REPORT_INTERVAL = 1000
_MAX_DISTINCT_NOTES = 1000

type Row = dict[str, Any]


class Update(NamedTuple):
    """The rows of `tschorus.timeline` that a chunk of samples completes.

    Parameters
    ----------
    windows : list of dict
        One row per window, keyed by column name.
    events : list of dict
        One row per event, keyed by column name.
    """

    windows: list[Row]
    events: list[Row]


class StreamProcessor(Protocol):
    """Applies a model to one recording, whose chunks have the training channels at the training rate."""

    def process_chunk(self, chunk: Recording) -> Update: ...

    def flush(self) -> Update:
        """End the current segment, and return its last rows. Later chunks start a new segment."""


class StreamLog:
    """Logs a stream's diagnostics as they occur, and their totals at its end."""

    def __init__(self) -> None:
        self.source = "stream"
        self._counts: Counter[str] = Counter()
        self._notes: set[str] = set()
        self._last_malformed_line = 0
        self._consecutive_count = 0

    def report_note(self, note: str) -> None:
        """Log `note`, unless it has been logged before."""
        if note not in self._notes and len(self._notes) < _MAX_DISTINCT_NOTES:
            self._notes.add(note)
            logger.info(note)

    def count_rows(self, template: str, count: int = 1) -> None:
        """Add `count` to the total that `template` formats. The first count is logged at once."""
        if count and not self._counts[template]:
            self.report_note(template.format(count))
        self._counts[template] += count

    def report_malformed(self, line_number: int, problem: str) -> None:
        """Log a malformed line, or only every thousandth in a long run. `line_number` is 0 for arrays and frames."""
        self._counts["{:,} malformed row(s) counted as missing."] += 1
        is_consecutive = line_number == self._last_malformed_line + 1
        self._consecutive_count = self._consecutive_count + 1 if is_consecutive else 1
        self._last_malformed_line = line_number
        location = f"{self.source}, line {line_number}" if line_number else self.source
        if self._consecutive_count < _MAX_CONSECUTIVE_REPORTS:
            logger.warning("%s: %s. The row counts as missing.", location, problem)
        elif self._consecutive_count % _REPEATED_REPORT_INTERVAL == _MAX_CONSECUTIVE_REPORTS:
            logger.warning("%s: %s. %d lines in a row are malformed.", location, problem, self._consecutive_count)

    def report_totals(self) -> None:
        for template, count in (+self._counts).items():
            self.report_note(template.format(count))


def merge_updates(updates: Iterable[Update]) -> Update:
    total = Update([], [])
    for update in updates:
        total.windows.extend(update.windows)
        total.events.extend(update.events)
    return total


def append_chunk(buffer: Recording | None, chunk: Recording) -> Recording:
    if buffer is None:
        return chunk
    times = None if buffer.times is None or chunk.times is None else np.concatenate([buffer.times, chunk.times])
    return replace(chunk, values=np.hstack([buffer.values, chunk.values])).with_time_axis(times=times)


def copy_tail(chunk: Recording, start: int) -> Recording:
    """Return a copy of `chunk` from row `start` on, so that the earlier rows can be freed."""
    return chunk.select_rows(np.arange(start, len(chunk)))
