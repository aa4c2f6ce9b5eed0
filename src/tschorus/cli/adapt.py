"""The `adapt` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import tschorus
from tschorus.cli.options import (
    ModelArgument,
    add_option_groups,
    check_output,
    print_notes,
)
from tschorus.cli.reading_options import FILE_OPTIONS, READING_OPTIONS, DataArgument
from tschorus.errors import InputError
from tschorus.models.registry import Task

if TYPE_CHECKING:
    import numpy as np


def _read_adaptation_data(
    model: Any, sources: list[Path], unlabelled: bool, read_options: dict[str, Any]
) -> tuple[tschorus.Dataset, np.ndarray | None]:
    """Return the labelled cases and their labels or, if there are no labels, all cases and None.

    A directory name is a label only if `read_options` says so, because new files need not be sorted by class.
    """
    import numpy as np

    from tschorus.io.read import read_like

    has_label_option = "label" in read_options or "labels" in read_options or "label_columns" in read_options
    if unlabelled and has_label_option:
        raise InputError("--unlabelled ignores all labels, so it cannot be used with --label or --labels.")
    if has_label_option:
        data = read_like(sources, model.layout_, labelled=True, **read_options)
        return data, data.require_labels()
    data = model.read(sources, **read_options)
    if unlabelled or data.y is None:
        return data, None
    is_labelled = np.array([label is not None and label == label for label in data.y.tolist()])
    return (data[is_labelled], data.y[is_labelled]) if is_labelled.any() else (data, None)


def _adapt_detector(model: Path, sources: list[Path], output: Path, read_options: dict[str, Any]) -> None:
    if label_options := sorted(read_options.keys() - FILE_OPTIONS.keys()):
        raise InputError(f"`{label_options[0]}` does not apply to a detector, which accepts all of DATA as normal.")
    detector = tschorus.load(model)
    if not isinstance(detector, tschorus.AnomalyDetector):
        raise InputError(f"{model} holds a {type(detector).__name__}, which takes no feedback. Use --model anomaly.")
    normal = detector.read(sources, **read_options)
    print_notes(normal.notes)
    detector.partial_fit(normal).save(output)
    print_notes([f"Wrote {output}: accepted {len(normal):,} case(s) as normal."])


@add_option_groups(
    read_options=FILE_OPTIONS | {name: READING_OPTIONS[name] for name in ("label", "labels", "label_columns")}
)
def adapt(
    model: ModelArgument,
    data: DataArgument,
    *,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write, such as ana.tsc.")],
    unlabelled: Annotated[bool, Option("--unlabelled", help="Ignore any labels that DATA has.")] = False,
    read_options: dict[str, Any],
) -> None:
    """Adapt a copy of a model to one new person or machine, or teach a detector that DATA is normal."""
    from tschorus.models.serialization import load_predictor

    check_output(output, model, data, read_options.get("labels"))
    classifier = load_predictor(model)
    if classifier.task is Task.ANOMALY_DETECTION:
        _adapt_detector(model, data, output, read_options)
        return
    if classifier.task is not Task.CLASSIFICATION:
        raise InputError(f"{model} holds no classifier or detector, and only those adapt.")
    cases, labels = _read_adaptation_data(classifier, data, unlabelled, read_options)
    print_notes(cases.notes)
    classifier.adapt(cases, labels).save(output)
    print_notes([f"Wrote {output}: adapted to {len(cases):,} {'unlabelled' if labels is None else 'labelled'} cases."])
