"""Streaming for `tschorus predict MODEL -`: reads CSV, and prints each result row as soon as it is final."""

import select
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase

import polars as pl

from tschorus._utils.atomic_write import write_stdout
from tschorus.deployment.streaming.base import Update
from tschorus.deployment.streaming.stream import Stream
from tschorus.errors import InputError
from tschorus.io.output import format_csv, format_json

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_CHECKPOINT_SECONDS = 1.0


class _StopRequested(Exception):
    """A stop signal has arrived."""


class _Checkpointer:
    """Saves a stream's state between reads, when all earlier input has been processed and its rows are printed."""

    def __init__(self, stream: Stream, source: BufferedIOBase) -> None:
        self._stream = stream
        self._source = source
        self._due_time = 0.0
        self.has_changes = False

    def request_save(self) -> None:
        """Make the next checkpoint due now, so that a printed event is rarely repeated after a crash."""
        self._due_time = 0.0

    def save_if_due(self) -> None:
        """Save at most once per `_CHECKPOINT_SECONDS`, and also when the input is idle for the rest of that time."""
        if not self.has_changes:
            return
        timeout = self._due_time - time.monotonic()
        with suppress(OSError):  # Windows cannot wait for a pipe, so every read has a checkpoint
            if timeout > 0 and select.select([self._source], [], [], timeout)[0]:
                return
        self._stream.save_state()
        self._due_time, self.has_changes = time.monotonic() + _CHECKPOINT_SECONDS, False


class _InterruptibleSource(BufferedIOBase):
    """Raises `_StopRequested` from `read1` only, so that a signal never leaves the stream half updated."""

    def __init__(self, source: BufferedIOBase, before_read: Callable[[], None] | None) -> None:
        self.signal_number: int | None = None
        self._before_read = before_read
        self._source = source
        self._is_reading = False

    def read1(self, size: int = -1, /) -> bytes:
        if self._before_read:
            self._before_read()
        self._is_reading = True
        try:
            if self.signal_number:
                raise _StopRequested
            return self._source.read1(size)
        finally:
            self._is_reading = False

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        previous_handlers = {number: signal.signal(number, self._request_stop) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _request_stop(self, signal_number: int, frame: object) -> None:
        signal.signal(signal_number, signal.SIG_DFL)  # a second one ends the process, even if stdout is blocked
        self.signal_number = signal_number
        if self._is_reading:
            raise _StopRequested


def print_stream(
    stream: Stream, source: BufferedIOBase, segments: bool, as_json: bool, has_state: bool = False
) -> None:
    """Print the windows, or with `segments` the events, as CSV or as JSON Lines.

    With `has_state`, the stream is saved instead of closed, so that its events stay open for the next run.
    """
    checkpointer = _Checkpointer(stream, source)
    has_header = False
    has_rows = False

    def print_update(update: Update) -> None:
        nonlocal has_header, has_rows
        has_rows |= bool(update.windows or update.events)
        rows = update.events if segments else update.windows
        checkpointer.has_changes = True
        if rows:
            checkpointer.request_save()
            table = pl.DataFrame(rows, infer_schema_length=None)
            write_stdout(format_json(table, lines=True) if as_json else format_csv(table, header=not has_header))
            has_header = True

    interruptible = _InterruptibleSource(source, checkpointer.save_if_due if has_state else None)
    with interruptible.handle_signals():
        try:
            with suppress(_StopRequested):
                for update in stream.read_text(interruptible):
                    print_update(update)
        finally:  # an error or a signal must not lose the current event
            if not has_state:
                print_update(stream.close())
        if has_state:  # after an error, rows may be unprinted, so the previous checkpoint stays
            stream.save_state()
    if interruptible.signal_number:
        raise SystemExit(128 + interruptible.signal_number)
    if not has_rows and not has_state:
        raise InputError("stdin ended before it had enough samples, without a pause, for one window.")
