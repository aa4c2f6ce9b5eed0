"""`export`, which selects the format from the output's suffix."""

from pathlib import Path
from typing import Any

from tschorus._utils.typing import FilePath
from tschorus.deployment.export import onnx_graph
from tschorus.deployment.export.c_source import Footprint, export_c
from tschorus.errors import InputError
from tschorus.models.fitted import FittedModel
from tschorus.models.registry import Task, get_task

_EXPORTED_TASKS = Task.CLASSIFICATION, Task.REGRESSION, Task.EMBEDDING
_C_SUFFIXES = ".c", ".cc", ".cpp"


def _require_exportable(model: Any) -> None:
    if get_task(model) in _EXPORTED_TASKS and hasattr(model, "assess"):
        model._check_is_fitted()
        if model.state_.exportable:
            return
    raise InputError(
        f"{model!r} cannot be exported. Export supports a Classifier or a Regressor without `extra_features`, "
        "an Embedder, or a TS2VecFMClassifier with the logistic probe."
    )


def export(
    model: FittedModel, path: FilePath, length: int | None = None, *, prefix: str | None = None, self_test: bool = False
) -> Footprint | None:
    """Write a fitted model as an ONNX graph or as C source. Both run without tschorus.

    A `path` that ends in .c, .cc or .cpp gives C99 for a model with `max_model_size`, and a .h file beside it that
    documents the functions.

    Any other `path` gives an ONNX graph. Its input `X` is float32 of shape (n_cases, n_channels, length). A
    classifier's outputs are `probabilities` and `familiarity`, a regressor's are `prediction`, `lower`, `upper` and
    `familiarity`, and an embedder's is `embedding`. They are NaN for a case that is padded or has an infinite value.
    The metadata has `channels`, `units`, `rate`, `step`, and a predictor's `classes` or `coverage`, each as JSON.

    Parameters
    ----------
    model : Classifier, Regressor, Embedder or TS2VecFMClassifier
        A fitted model without `extra_features`. A `TS2VecFMClassifier` must have the logistic probe.
    path : str or path-like
        The file to write.
    length : int, optional
        The number of timepoints per case. Defaults to the length of the training cases.
    prefix : str, optional
        For C, the start of every public name. By default, the name of the file.
    self_test : bool, default=False
        For C, whether to add a function that checks three stored windows against the outputs of Python.

    Returns
    -------
    Footprint or None
        For C, the `flash_bytes`, `ram_bytes` and `window_bytes` on a Cortex-M4, as upper estimates.

    Raises
    ------
    InputError
        If the model cannot be exported, a parameter is invalid, or `path` cannot be written.
    """
    _require_exportable(model)
    suffix = Path(path).suffix.lower()
    if suffix in _C_SUFFIXES:
        return export_c(model, Path(path), length, prefix, self_test)
    if suffix == ".h":
        raise InputError(f"{path} names a header. Name the .c file, and the header is written beside it.")
    if prefix is not None or self_test:
        raise InputError(f"`{'self_test' if self_test else 'prefix'}` applies only to C, and {path} is not a .c file.")
    onnx_graph.export(model, path, length)
    return None
