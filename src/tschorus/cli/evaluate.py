"""The `evaluate` command."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tschorus
from tschorus.cli.messages import printer
from tschorus.cli.options import (
    EVENT_OPTIONS,
    MODEL_OPTIONS,
    PREDICTORS,
    JsonOption,
    add_option_groups,
    build_model,
    check_output,
    get_read_options,
    print_notes,
    print_result,
)
from tschorus.cli.reading_options import READING_OPTIONS, DataArgument
from tschorus.errors import InputError
from tschorus.models.registry import Task

_SPLIT_HELP = (
    "What folds hold out: group, recording, case, block, run, or time (train only on the past). Default: groups if "
    "there are several, runs if neighbours in file order are alike, or else recordings. "
    "For an .npz file that holds both splits, train or test selects one."
)
_WINDOW_HELP = "Split recordings into windows, in samples (100) or time (2s). A list (1s,2s,4s) compares the lengths."
_MODEL_HELP = f"{', '.join(PREDICTORS)}. A list (default,chorustic) compares the models."
_NORMAL_LABEL_HELP = "For a detector: the label(s) of normal data, comma-separated. Default: 0, normal, ok and similar."


def parse_window_list(text: str | None) -> list[str] | str | None:
    """Return the items of a comma-separated --window, or `text` itself if it is one length.

    The comma of 1,5s is a decimal mark. That of 1,200 or 16,000 may group thousands, so reading refuses it.
    """
    if text is None or re.fullmatch(r"\d,\d{3}|\d+,0\d\d", text.strip()):
        return text
    separator = r"(?<=[^\W\d])\s*,|,\s" if re.search(r"[^\W\d]", text) else ","
    items = [item.strip() for item in re.split(separator, text) if item.strip()]
    if any(item.count(",") > 1 for item in items):
        raise InputError(f"--window {text} lists times without their unit. Give each its own, as in 1s,2s,4s.")
    return items if len(items) > 1 else next(iter(items), text)


def _build_estimators(model: str = "default", **parameters: Any) -> dict[str, Any]:
    """Return the estimator of each name in --model. A parameter is set on those that have it, and one must."""
    names = dict.fromkeys(name.strip().lower() for name in model.split(","))
    supported = {name: build_model(PREDICTORS, name).get_params() for name in names}
    unsupported = parameters.keys() - set().union(*supported.values())
    return {
        name: build_model(
            PREDICTORS, name, **{key: value for key, value in parameters.items() if key in {*keys, *unsupported}}
        )
        for name, keys in supported.items()
    }


def _load_fitted(path: Path, model_options: dict[str, Any]) -> Any:
    if unused := sorted(model_options.keys() - {"device"}):
        raise InputError(f"--{unused[0].replace('_', '-')} does not go with --fitted, which does not refit the model.")
    return tschorus.load(path, **model_options)


def _score_fitted(model: Any, data: list[Path], read_options: dict[str, Any]) -> Any:
    from tschorus.evaluation.evaluate import evaluate_sources, read_sources

    _, test = read_sources(model, None, data, None, read_options)
    print_notes(test.notes)
    return evaluate_sources(model, None, test)


def _fit_and_score(
    estimators: dict[str, Any],
    data: list[Path],
    test: list[Path] | None,
    read_options: dict[str, Any],
    **cv_options: Any,
) -> Any:
    from tschorus.evaluation.evaluate import evaluate_sources, read_sources

    first = next(iter(estimators.values()))
    options = dict(get_read_options(first, read_options))
    window = parse_window_list(options.pop("window", None))
    estimator = estimators if len(estimators) > 1 or isinstance(window, list) else first
    train, _ = read_sources(estimator, data, None, window, options)
    print_notes(train.notes)
    train.reference.require_labels()
    test_source = train.read_test(test, options) if test else None
    if test_source:
        print_notes(f"Test set: {note}" for note in test_source.notes if note not in train.notes)
    return evaluate_sources(estimator, train, test_source, **cv_options)


@add_option_groups(
    read_options=READING_OPTIONS | {"split": (str, _SPLIT_HELP), "window": (str, _WINDOW_HELP)},
    model_options=MODEL_OPTIONS | {"model": (str, _MODEL_HELP)},
    detector_options=EVENT_OPTIONS | {"normal_label": (str, _NORMAL_LABEL_HELP)},
)
def evaluate(
    data: DataArgument,
    *,
    test: Annotated[
        list[Path] | None, Option(help="Fit on DATA and score on this, instead of cross-validating. May be repeated.")
    ] = None,
    fitted: Annotated[Path | None, Option(help="Score this saved model on DATA, without refitting.")] = None,
    folds: Annotated[int | None, Option(help="Default: one per group for up to ten groups, otherwise five.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    as_json: JsonOption = False,
    read_options: dict[str, Any],
    model_options: dict[str, Any],
    detector_options: dict[str, Any],
) -> None:
    """Score a model on held-out cases or a detector on labelled events, or compare models and window lengths."""
    check_output(report, data, test, fitted, read_options.get("labels"), model_options.get("weights"))
    strategy = None
    if read_options.get("split") not in (None, "train", "test"):
        strategy = read_options["split"].lower()
        read_options = {name: value for name, value in read_options.items() if name != "split"}
    if fitted and (test or folds or strategy):
        raise InputError(
            "--fitted scores a saved model on all of DATA. It does not go with --test, --folds or --split."
        )
    estimators = {"fitted": _load_fitted(fitted, model_options)} if fitted else _build_estimators(**model_options)
    model, *others = estimators.values()
    result: Any
    if model.task is Task.ANOMALY_DETECTION and not others:
        normal, labelled = (None, data) if fitted else (data, test)
        options: dict[str, Any] = read_options | detector_options | {"split": strategy, "folds": folds}
        result = tschorus.evaluate(model, normal, test=labelled, **options)
        print_notes(result.labelled.data.notes)
    elif detector_options:
        raise InputError(f"--{next(iter(detector_options)).replace('_', '-')} applies only to a single detector.")
    elif fitted:
        result = _score_fitted(model, data, read_options)
    else:
        cv_options = {"strategy": strategy, "fold_count": folds, "random_state": model_options.get("random_state", 0)}
        result = _fit_and_score(estimators, data, test, read_options, **cv_options)
    result.notes[:] = map(printer.rewrite_parameters, result.notes)
    # Print the scores first, so that they are not lost if the report cannot be written.
    print_result(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if report:
        result.report(report)
        print_notes([f"Wrote {report}."])
