"""Every public name has a complete numpydoc docstring and real types in its signature."""

import annotationlib
import inspect
import re
from importlib.metadata import version

import pytest
from numpydoc.validate import validate

import tschorus
from tschorus.evaluation.results import Evaluation, RegressionEvaluation
from tschorus.progress import shown

# An extended summary, examples and a "See Also" section are optional, and the summary starts on the first line.
OPTIONAL_CHECKS = {"ES01", "EX01", "SA01", "GL01"}


def collect_public_objects():
    """Map the dotted path of each public class, function and method to the object, once for each definition."""
    exported = [getattr(tschorus, name) for name in tschorus.__all__] + [Evaluation, RegressionEvaluation, shown]
    objects = {f"{value.__module__}.{value.__qualname__}": value for value in exported}
    for public_class in filter(inspect.isclass, exported):
        for name, method in inspect.getmembers(public_class, inspect.isfunction):
            if not name.startswith("_") and method.__module__.startswith("tschorus"):
                objects[f"{public_class.__module__}.{public_class.__qualname__}.{name}"] = method
    return {path: value for value, path in {value: path for path, value in objects.items()}.items()}


PUBLIC_OBJECTS = collect_public_objects()


@pytest.mark.parametrize("path", PUBLIC_OBJECTS)
def test_docstring_is_complete(path):
    assert [error for error in validate(path)["errors"] if error[0] not in OPTIONAL_CHECKS] == []


@pytest.mark.parametrize("path", PUBLIC_OBJECTS)
def test_signature_has_no_any(path):
    value = PUBLIC_OBJECTS[path]
    function = value.__init__ if inspect.isclass(value) else value
    annotations = annotationlib.get_annotations(inspect.unwrap(function), format=annotationlib.Format.STRING)
    assert {name: text for name, text in annotations.items() if re.fullmatch(r"(typing\.)?Any( \| None)?", text)} == {}


def test_version_is_that_of_the_distribution():
    assert tschorus.__version__ == version("tschorus")
