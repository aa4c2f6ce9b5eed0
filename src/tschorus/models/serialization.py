"""Conversion between models and the records of a model file, according to `registry` and `schema`."""

from collections.abc import Callable
from typing import Any

from tschorus._utils.typing import FilePath
from tschorus.errors import InputError
from tschorus.models.registry import MODELS_BY_TAG, PREDICTION_TASKS, Estimator, Task, load_predictor_class
from tschorus.models.schema import FITTED_ATTRIBUTES, PARTS, find_part_tag
from tschorus.persistence.model_file import compute_checksum, make_newer_version_error, read_record, write_record
from tschorus.persistence.records import Record


class SerializableModel:
    """A model that is stored as a tag, its constructor parameters and its `FITTED_ATTRIBUTES`."""

    def _get_tag(self) -> str | None:
        """Return the model's tag in the registry, or None if its class is not registered."""
        raise NotImplementedError

    def _get_stored_parameters(self) -> dict[str, Any]:
        raise NotImplementedError


def _map_items(convert: Callable[[Any], Any], value: Any) -> Any:
    """Apply `convert` to the items of a list, tuple or dict. Any other value is returned unchanged."""
    if isinstance(value, list | tuple):
        return tuple(map(convert, value))
    if isinstance(value, dict):
        return {key: convert(item) for key, item in value.items()}
    return value


def _serialize(value: Any) -> Any:
    if tag := find_part_tag(type(value)):
        attributes = PARTS[tag].attributes
        return Record(tag, {name: _serialize(getattr(value, attribute)) for name, attribute in attributes.items()})
    if isinstance(value, SerializableModel) and (tag := value._get_tag()):
        attributes = vars(value)
        fitted = {name: attributes[key] for name, key in FITTED_ATTRIBUTES.items() if key in attributes}
        return Record(tag, _serialize({"parameters": value._get_stored_parameters(), **fitted}))
    return _map_items(_serialize, value)


def _serialize_model(model: SerializableModel) -> Record:
    if not isinstance(record := _serialize(model), Record):
        raise InputError(f"Cannot save a {type(model).__name__}: a model file holds only tschorus's own models.")
    return record


def _deserialize(value: Any) -> Any:
    if not isinstance(value, Record):
        return _map_items(_deserialize, value)
    if spec := MODELS_BY_TAG.get(value.tag):
        estimator = spec.load_class()(**_deserialize(value.fields["parameters"]))
        vars(estimator).update(_deserialize_fitted_attributes(value))
        return estimator
    part = PARTS[value.tag]
    return part.load_class()(**{part.attributes[name]: _deserialize(field) for name, field in value.fields.items()})


def _deserialize_fitted_attributes(record: Record) -> dict[str, Any]:
    fields = record.fields.items()
    return {FITTED_ATTRIBUTES[name]: _deserialize(field) for name, field in fields if name != "parameters"}


def save_model(model: SerializableModel, path: FilePath) -> None:
    write_record(_serialize_model(model), path)


def compute_fingerprint(model: SerializableModel) -> str:
    """Return a checksum that is equal for two models if they would be saved as the same file."""
    return compute_checksum(_serialize_model(model))


def load(path: FilePath, device: str = "auto") -> Estimator:
    """Load a model that `save` wrote, in this release or an earlier one.

    The file holds only JSON and arrays, so loading runs no code from it.

    Parameters
    ----------
    path : str or path-like
        The model file.
    device : str, default="auto"
        The device to run the model on: "cpu", "cuda", or "auto" for CUDA if it is available.

    Returns
    -------
    estimator
        The fitted estimator, of the class that was saved.

    Raises
    ------
    InputError
        If the file is missing or damaged, or was saved by a newer release.
    """
    record = read_record(path)
    try:
        return _deserialize(record).set_params(device=device)
    except (KeyError, TypeError) as error:  # the checksum is valid, so a tag or field is unknown
        raise make_newer_version_error(path) from error


def load_predictor(path: FilePath, device: str = "auto") -> Any:
    """Load a model for prediction only. This starts much faster than `load`, because it imports no scikit-learn."""
    record = read_record(path)
    try:
        spec = MODELS_BY_TAG[record.tag]
        fitted = _deserialize_fitted_attributes(record)
    except (KeyError, TypeError) as error:
        raise make_newer_version_error(path) from error
    if spec.task is Task.FORECASTING:
        raise InputError(f"{path} holds a forecaster, which only Python runs. Open it with tschorus.load.")
    if spec.task not in PREDICTION_TASKS:
        raise InputError(f"{path} holds a {spec.class_name}, which embeds but does not classify.")
    return load_predictor_class(spec.task)(record.tag, record.fields["parameters"], device, fitted)
