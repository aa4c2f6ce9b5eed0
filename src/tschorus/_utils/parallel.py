"""Thread counts, and limits that keep the BLAS thread pools from competing with the networks' threads."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# A matrix product with fewer multiplications than this is faster on one thread.
_MIN_THREADED_PRODUCT_SIZE = 1e9
# All products in a fit on up to this many cases are below that size.
MAX_SINGLE_THREADED_FIT_CASES = 3000


def _read_cgroup_quota(directory: Path) -> float:
    """Return the CPU quota of one control group of version 2 or 1, in CPUs. It is infinite if there is none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # an unlimited quota is "max" in version 2, and -1 in version 1
            quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
            if quota > 0:
                return quota / period
    return math.inf


@cache
def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the lowest CPU quota of this process's control groups and their ancestors, as `docker --cpus` sets."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                quotas += [_read_cgroup_quota(mount / ancestor) for ancestor in (group, *group.parents)]
    return min(quotas)


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is a positive integer, and otherwise the usable CPUs within the CPU quota."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    return (requested.isdecimal() and int(requested)) or math.ceil(min(os.process_cpu_count() or 1, read_cpu_quota()))


@cache
def _find_blas_libraries(is_scipy_loaded: bool) -> list[Any]:
    """The argument is the cache key: a controller sees only the loaded libraries, and SciPy loads a second BLAS."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def limit_blas_threads(multithreaded: bool) -> Iterator[None]:
    """Limit BLAS to one thread, or to `get_thread_count()` if `multithreaded`.

    Pool threads busy-wait after each call, which halves the speed of a sequence of small calls.
    """
    # `ThreadpoolController.limit` also collects every library's details, which takes 5% of a single prediction.
    limit = get_thread_count() if multithreaded else 1
    libraries = _find_blas_libraries("scipy.linalg" in sys.modules)
    changed = [(library, count) for library in libraries if (count := library.get_num_threads()) != limit]
    try:
        for library, _ in changed:
            library.set_num_threads(limit)
        yield
    finally:
        for library, count in changed:
            library.set_num_threads(count)


def compute_gram_matrix(rows: np.ndarray) -> np.ndarray:
    """Return `rows @ rows.T`, multithreaded if it is large."""
    with limit_blas_threads(multithreaded=rows.size * len(rows) > _MIN_THREADED_PRODUCT_SIZE):
        return rows @ rows.T
