"""Maps a task over files, in this process or on a Dask cluster."""

import logging
import operator
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tschorus.errors import InputError, create_missing_extra_error

logger = logging.getLogger(__name__)

type FileTask = Callable[[str], str | None]  # takes a file name, and returns an error message or None
type FileResults = Iterator[tuple[str, str | None]]

# Tasks are pickled, so these must agree between the machines. For Python, only major.minor is compared.
_MATCHED_PACKAGES = ("python", "tschorus", "dask", "distributed")


def _get_version(packages: dict[str, str | None], name: str) -> str:
    version = packages.get(name) or "none"
    return ".".join(version.split(".")[:2]) if name == "python" else version


def check_versions(versions: dict[str, Any]) -> None:
    """Raise InputError if the cluster's package versions differ from ours. `versions` is from `Client.get_versions`."""
    local_packages = versions["client"]["packages"]
    machines = {f"the worker {address}": info["packages"] for address, info in versions["workers"].items()}
    # The scheduler only forwards tasks, so it does not need tschorus.
    machines["the scheduler"] = {**versions["scheduler"]["packages"], "tschorus": local_packages.get("tschorus")}
    for machine, remote_packages in machines.items():
        for name in _MATCHED_PACKAGES:
            local_version = _get_version(local_packages, name)
            remote_version = _get_version(remote_packages, name)
            if remote_version != local_version:
                raise InputError(
                    f"The version of {name} is {local_version} here, but {remote_version} on {machine}. "
                    "Install the same versions on every machine."
                )


def _submit_tasks(client: Any, task: FileTask, names: list[str]) -> FileResults:
    from distributed import KilledWorker, as_completed

    if not client.nthreads():
        logger.info("Waiting for a worker to join %s.", client.scheduler.address)
        client.wait_for_workers(1)
    check_versions(client.get_versions(packages=["tschorus"]))
    # The model is submitted as a task, not scattered, so it is recomputed if the workers that hold it die.
    shared_task = client.submit(pickle.loads, pickle.dumps(task), pure=False)
    futures = client.map(operator.call, [shared_task] * len(names), names, pure=False)
    names_by_future = dict(zip(futures, names, strict=True))
    for future in as_completed(futures, loop=client.loop):
        try:
            yield names_by_future[future], future.result()
        except KilledWorker:
            yield names_by_future[future], "Every worker that tried it died, perhaps for lack of memory."


def _map_on_cluster(task: FileTask, names: list[str], scheduler: str) -> FileResults:
    try:
        from distributed import Client
        from distributed.versions import VersionMismatchWarning
    except ImportError as error:
        raise create_missing_extra_error("--scheduler", "dask") from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        warnings.simplefilter("ignore", VersionMismatchWarning)  # `check_versions` reports the relevant mismatches
        # Dask raises many exception types, including those of its workers.
        try:
            client = Client(scheduler, set_as_default=False)
        except Exception as error:
            raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {str(error) or repr(error)}") from error
        try:
            with client:
                yield from _submit_tasks(client, task, names)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The Dask cluster at {scheduler} failed: {type(error).__name__}: {error}\nCheck that it is still "
                "running, with this version of tschorus on every worker. A rerun keeps the finished parts."
            ) from error


def map_files(task: FileTask, names: list[str], scheduler: str | None) -> FileResults:
    """Return an iterator of `(name, task(name))`, in order of completion."""
    if scheduler and names:
        return _map_on_cluster(task, names, scheduler)
    return ((name, task(name)) for name in names)
