"""Progress bars on stderr, which are drawn only inside `shown()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def shown() -> Iterator[None]:
    """Draw progress bars on stderr inside a `with` block, if stderr is a terminal.

    Yields
    ------
    None
        Bars are drawn until the block exits.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    display = Progress(console=console, transient=True, redirect_stdout=False) if console.is_terminal else None
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def hide_progress() -> Iterator[None]:
    """Suppress progress bars inside a `with` block, such as one that runs many short tasks."""
    token = _display.set(None)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def track_progress(description: str, total: float, completed: float = 0) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a progress bar by the given number of units, out of `total`."""
    display = _display.get()
    if display is None:
        yield lambda amount: None
        return
    from rich.markup import escape

    bar = display.add_task(escape(description), total=total, completed=int(completed))
    display.start()
    try:
        yield lambda amount: display.advance(bar, amount)
    finally:
        display.remove_task(bar)
        # A display left running would erase the last lines of the result when it stops.
        if not display.tasks:
            display.stop()
