"""Size limits, each checked before the work that it protects. docs/reference/limits.md explains them."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tschorus.errors import InputError

_MIN_CHECKED_BYTES = 2**22  # smaller allocations are not worth the system calls
_RESERVED_BYTES = 2**28  # for thread stacks and batches in Polars, which aborts the process if an allocation fails
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


def _get_memory_limits() -> list[tuple[int, int]]:
    """Return `(max_bytes, used_bytes)` for physical memory, the container and each resource limit that is set."""
    import psutil

    usage = psutil.Process().memory_info()
    memory_limits = [(psutil.virtual_memory().total, usage.rss)]
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError):  # the file is absent, or holds "max"
            memory_limits.append((int(_CGROUP_LIMIT_PATH.read_text()), usage.rss))
        for kind, used_bytes in ((resource.RLIMIT_DATA, usage.data), (resource.RLIMIT_AS, usage.vms)):
            if (max_bytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                memory_limits.append((max_bytes, used_bytes))
    return memory_limits


def check_memory(byte_count: float, subject: object, advice: str = "", *, is_total: bool = False) -> None:
    """Raise InputError unless the process can allocate `byte_count` more bytes, or hold that many if `is_total`."""
    if byte_count < _MIN_CHECKED_BYTES:
        return
    free_bytes = min(max_bytes - (0 if is_total else used_bytes) for max_bytes, used_bytes in _get_memory_limits())
    free_bytes = max(0, free_bytes - _RESERVED_BYTES)
    if byte_count > free_bytes:
        raise InputError(
            f"{subject}: about {byte_count / 2**20:,.0f} MiB of memory is needed, which is over the limit of "
            f"{free_bytes / 2**20:,.0f} MiB that this process can use. {advice or INPUT_BYTES.advice}"
        )


@dataclass(frozen=True)
class Limit:
    """An upper bound on a count. `unit` says what is counted, and `advice` how to get below the bound."""

    maximum: int
    unit: str
    advice: str
    bytes_per_item: int = 0  # if set, `count` items must also fit the memory of the process

    def check(self, count: float, subject: object) -> None:
        """Raise InputError, with `subject` as the message prefix, if `count` exceeds the limit."""
        if count > self.maximum:
            raise InputError(
                f"{subject}: {count:,.0f} {self.unit} is over the limit of {self.maximum:,}. {self.advice}"
            )
        check_memory(float(count) * self.bytes_per_item, subject, self.advice, is_total=True)


INPUT_BYTES = Limit(16 * 2**30, "bytes of input", "Read it in several parts.")
UNPACKED_BYTES = Limit(4 * 2**30, "unpacked bytes", "Unpack the file first.", bytes_per_item=3)
INPUT_VALUES = Limit(
    2**30, "values", "Read it in several parts, or choose channels with `channels`.", bytes_per_item=16
)
EMPTY_CELLS = Limit(2**25, "empty cells", "Delete the cells that lie far below or to the right of the table.")
EMPTY_COLUMNS = Limit(1_000, "empty columns", EMPTY_CELLS.advice)
COLUMNS = Limit(100_000, "columns", "Save long series with a row per timestep.")
STREAM_LINE_LENGTH = Limit(2**22, "characters in a line of a live stream", "Send CSV text, with one line per timestep.")
CHANNELS = Limit(10_000, "channels", "Are the axes swapped? The order is (cases, channels, time).")
RATE_RATIO = Limit(100_000, "times as fast or slow", "Check `rate` and `time_unit`.")
WINDOWS = Limit(20_000_000, "windows", "Use a larger `step`.")
CLASSES = Limit(1_000, "classes", "Is this the right label column? For a numeric target, use `tschorus.Regressor`.")
FEATURES = Limit(2**31, "features held at once", "Use fewer cases, a larger `step`, or fewer `channels`.")
EXPORTED_STEPS = Limit(32_768, "steps per case in an ONNX graph", "Cut the recordings with `window`.")
SVM_CASES = Limit(50_000, "training cases for the SVM probe", "Use the default model, or a logistic probe.")
FORECAST_VALUES = Limit(250_000, "values in one forecast", "Use a shorter horizon, or fewer channels at a time.")
LAGS = Limit(5_000, "lags", "Resample the series to a longer interval.")
