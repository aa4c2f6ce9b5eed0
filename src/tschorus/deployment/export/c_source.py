"""C export: a fitted model with a flash budget, traced into a source file and a header for a microcontroller."""

import re
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tschorus._utils.arrays import Array
from tschorus._utils.atomic_write import atomic_write, check_output_path
from tschorus.data.cases import Cases
from tschorus.data.settings import count_span_samples, get_target_names
from tschorus.errors import InputError
from tschorus.models.compact.extraction import FixedLengthExtractor, make_channelwise
from tschorus.models.registry import Task
from tschorus.networks.engine.c_backend.program import compile_program, format_array, format_float
from tschorus.networks.engine.tracer import Symbol

# The flash of the functions in the template, and the stack of the deepest call, under gcc -Os on a Cortex-M4.
_INTERFACE_BYTES = 500
_STACK_BYTES = 400
_SELF_TEST_WINDOWS = 3


@dataclass(frozen=True)
class Footprint:
    """Upper estimates, in bytes, of what exported C takes on a Cortex-M4.

    Attributes
    ----------
    flash_bytes : int
        Code and constants, with the functions of libm and without the self-test.
    ram_bytes : int
        The arena and the stack.
    window_bytes : int
        One window, which the caller or a stream holds.
    """

    flash_bytes: int
    ram_bytes: int
    window_bytes: int


def format_string(text: object) -> str:
    """Return a C literal of the UTF-8 bytes of `text`. It has no trigraph, comment delimiter or line break."""
    escaped = re.sub(rb"[^\w .,:;()+=%^-]", lambda match: b"\\%03o" % match[0][0], str(text).encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _get_extractor(model: Any) -> FixedLengthExtractor:
    extractor = getattr(model, "_descriptor_space", None) and model._descriptor_space.extractor
    if not isinstance(extractor, FixedLengthExtractor):
        raise InputError(
            "Only a Classifier or a Regressor with a size budget can be exported as C. "
            "Fit it with `max_model_size='32kB'`, or export it to a .onnx file."
        )
    return extractor


def _resolve_prefix(prefix: str | None, path: Path) -> str:
    if prefix is None:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
        return stem if stem[:1].isalpha() else f"model_{stem}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        raise InputError(f"`prefix={prefix!r}` must be an ASCII letter followed by letters, digits and underscores.")
    return prefix.rstrip("_")


def get_step(model: Any) -> int | None:
    """Return the samples between the starts of the training windows, or None if the cases were not windows."""
    layout = model.layout_
    if layout is None or layout.settings.window is None:
        return None
    return count_span_samples(layout.settings.step or layout.settings.window, layout.rate, "step")


def _compute_outputs(model: Any, windows: Array) -> dict[str, Array]:
    """Return the fields of the result struct for `(cases, channels, time)` values or a symbol."""
    n_cases, n_channels, length = windows.shape
    outputs = model.assess(Cases(windows, np.full(n_cases, length), n_channels))
    return outputs | {"familiarity": model.monitor_.familiarity.compute_p_values(outputs.pop("novelty_scores"))}


def _make_self_test_windows(model: Any, extractor: FixedLengthExtractor) -> np.ndarray:
    """Return noisy oscillations at the level and scale of the training data. The last has missing values."""
    rng = np.random.default_rng(0)
    shape = _SELF_TEST_WINDOWS, model.n_channels_, extractor.length
    windows = np.sin(np.arange(shape[2]) * rng.uniform(0.02, 0.5, (*shape[:2], 1))) + rng.normal(0, 0.3, shape)
    means, log_stds = model.monitor_.statistics.standardizer.mean.T[:2, :, None]
    windows[:, extractor.channels] = means + 2 * np.exp(log_stds) * windows[:, extractor.channels]
    windows[-1, :, 2:-1:7] = np.nan
    return windows.astype(np.float32)


def _describe_model(model: Any, length: int, output_count: int) -> dict[str, Any]:
    layout = model.layout_
    is_classifier = model.task is Task.CLASSIFICATION
    units = (layout and layout.units) or [None] * model.n_channels_
    return {
        "is_classifier": is_classifier,
        "names": model.classes_.tolist() if is_classifier else get_target_names(layout, output_count),
        "channels": model.input_.channel_names or range(model.n_channels_),
        "units": [unit or "" for unit in units],
        "rate": format_float((layout and layout.rate) or 0),
        "length": length,
        "step": get_step(model) or length,
    }


def export_c(model: Any, path: Path, length: int | None, prefix: str | None, self_test: bool) -> Footprint:
    """Write the source file `path`, and a header beside it."""
    extractor = _get_extractor(model)
    if length not in (None, extractor.length):
        raise InputError(f"`length={length}` is invalid: this model reads windows of {extractor.length:,} steps.")
    if re.search(r"""["'\\\x00-\x1f]|\?\?""", path.name):
        raise InputError(f"C cannot include a header named like {path.name!r}. Choose a name without punctuation.")
    prefix = _resolve_prefix(prefix, path)
    paths = {"model.h.jinja": check_output_path(path.with_suffix(".h")), "model.c.jinja": check_output_path(path)}

    traced = copy(model)
    traced.state_ = replace(model.state_, model=make_channelwise(model.state_.model))
    window = Symbol.create_input(np.float64, (1, model.n_channels_, extractor.length))
    outputs = _compute_outputs(traced, window)
    program = compile_program(window, outputs)
    fields = [name for name in outputs if name != "familiarity"]
    context = _describe_model(model, extractor.length, len(model.state_.model.intercepts))
    if self_test:
        windows = _make_self_test_windows(model, extractor)
        expected = _compute_outputs(model, windows)[fields[0]].astype(np.float32)
        scales = np.ones(expected.shape[1]) if context["is_classifier"] else model.state_.scale
        arrays = {"windows": windows, "outputs": expected, "tolerances": (1e-3 * scales).astype(np.float32)}
        context["test_arrays"] = [format_array(f"test_{name}", values) for name, values in arrays.items()]
        context["test_count"] = len(windows)
    footprint = Footprint(
        program.flash_bytes + _INTERFACE_BYTES,
        4 * program.arena_size + _STACK_BYTES,
        4 * model.n_channels_ * extractor.length,
    )

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["c_string"] = format_string
    context |= {"prefix": prefix, "PREFIX": prefix.upper(), "header": paths["model.h.jinja"].name, "fields": fields}
    sources = {name: environment.get_template(name).render(context, program=program) for name in paths}
    for name, output_path in paths.items():
        with atomic_write(output_path) as temporary_path:
            temporary_path.write_text(sources[name], encoding="utf-8")
    return footprint
