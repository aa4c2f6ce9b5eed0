"""Explains a classifier's predictions by its nearest training cases, and by perturbing parts of the input.

The importance of a part is the decrease in the margin between the predicted class and the second most probable one
when that part is perturbed. The model is only called, so this works for every classifier.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from tschorus._utils.arrays import compute_mean_std
from tschorus._utils.typing import SeriesInput
from tschorus.data.cases import Cases, as_cases, interpolate_missing_in_place
from tschorus.data.dataset import as_dataset
from tschorus.deployment.timeline import to_series
from tschorus.errors import InputError
from tschorus.labelling.cases import build_indexed_table
from tschorus.models.fitted import FittedClassifier
from tschorus.models.registry import Task, get_task
from tschorus.models.training_summary import BandDecomposition, TrainingSummary
from tschorus.progress import hide_progress, track_progress

_EXAMPLE_COUNT = 3
_MAX_FINDINGS_PER_KIND = 3
# Only the channels that differ most from the alternative class are perturbed, and the best of those band by band.
_MAX_PERTURBED_CHANNELS = 12
_MAX_BAND_CHANNELS = 2
_MOMENT_COUNT = 8
# A moment is replaced by the parts of the same case at these circular shifts, as fractions of its length.
_DONOR_SHIFTS = 3 / 8, 5 / 8
# In score units, in which a clear prediction has a margin of about 1. Smaller effects are not reported.
_MIN_IMPORTANCE = 0.02


@dataclass(frozen=True)
class Finding:
    """One reason for a prediction. `explain_predictions` documents the fields."""

    kind: str
    importance: float
    description: str
    channel: str | None = None
    low: float | None = None
    high: float | None = None
    value: float | None = None
    reference: float | None = None
    example: int | None = None
    example_label: str | None = None


# A finding without its importance, and the perturbed cases whose mean effect is that importance.
type Perturbation = tuple[Finding, list[np.ndarray]]


@dataclass(frozen=True)
class Explanation:
    case: np.ndarray  # (channels, time), in the model's channel order and units
    code: int
    probability: float
    alternative: int
    channels: list[int] = field(default_factory=list)  # the perturbed ones, most important first
    findings: list[Finding] = field(default_factory=list)


class Explainer:
    def __init__(self, model: Any) -> None:
        if get_task(model) is not Task.CLASSIFICATION:
            raise InputError("Only the predictions of a tschorus classifier can be explained.")
        _, self._space = model._require_monitor("explanations")
        if model.summary_ is None:
            raise InputError("This model was saved by an earlier tschorus. It needs refitting for explanations.")
        self._model: FittedClassifier = model
        self.summary: TrainingSummary = model.summary_
        layout = model.layout_
        self.rate: float | None = layout and layout.rate
        self.time_unit, self.frequency_unit = ("s", "Hz") if self.rate else ("steps", "cycles per step")
        default_names = [f"channel {index + 1}" for index in range(model.n_channels_)]
        self.channel_names: list[str] = list(model.input_.channel_names or default_names)
        self.units = (layout and layout.units) or [None] * model.n_channels_

    def _format_value(self, value: float, channel: int) -> str:
        return f"{value:.3g} {self.units[channel] or ''}".rstrip()

    def _describe_contrast(self, value: float, reference: float, channel: int, alternative: int) -> str:
        value_text, reference_text = (self._format_value(number, channel) for number in (value, reference))
        return f"{value_text}, against {reference_text} in a typical case of {self._model.classes_[alternative]}"

    def _find_examples(self, case: np.ndarray) -> list[Finding]:
        outputs = self._space.apply_callback(
            as_cases([case]), self._model.device, lambda _, similarities: {"similarities": similarities}
        )
        similarities = outputs["similarities"][0]
        findings = []
        for landmark in np.argsort(-similarities, kind="stable")[:_EXAMPLE_COUNT]:
            label = str(self._model.classes_[self.summary.codes[landmark]])
            description = f"{self.summary.locations[landmark]}, labelled {label}"
            row = int(self.summary.rows[landmark])
            findings.append(
                Finding("example", float(similarities[landmark]), description, example=row, example_label=label)
            )
        return findings

    def _rank_channels(self, parts: BandDecomposition, alternative: int) -> np.ndarray:
        """Return the channels in decreasing order of their distance from the profile of the class `alternative`."""
        profile = np.column_stack([parts.means, parts.amplitudes])
        typical = np.column_stack([self.summary.levels[alternative], self.summary.amplitudes[alternative]])
        scales = np.maximum(profile[:, 1:], typical[:, 1:]).max(axis=1, keepdims=True)
        distances = np.abs(profile / 2 - typical / 2) / np.where(scales > 0, scales, np.inf)
        return np.argsort(-distances.sum(axis=1), kind="stable")

    def _remove_channel(self, case: np.ndarray, channel: int) -> Perturbation:
        """The model treats a channel without values as uninformative."""
        perturbed = case.copy()
        perturbed[channel] = np.nan
        name = self.channel_names[channel]
        return Finding("channel", 0, f"{name} as a whole", name), [perturbed]

    def _equalize_bands(
        self, case: np.ndarray, parts: BandDecomposition, channel: int, alternative: int
    ) -> Iterator[Perturbation]:
        """Give the channel the level, or one band's amplitude, that is typical of the class `alternative`."""

        def add_to_channel(change: np.ndarray | float) -> list[np.ndarray]:
            perturbed = case.copy()
            perturbed[channel] += change
            return [perturbed]

        name = self.channel_names[channel]
        level, reference = float(parts.means[channel]), float(self.summary.levels[alternative, channel])
        description = f"{name} has a mean of {self._describe_contrast(level, reference, channel, alternative)}"
        yield (
            Finding("level", 0, description, name, value=level, reference=reference),
            add_to_channel(reference - level),
        )

        edges = (self.summary.band_edges * (self.rate or 1)).tolist()
        amplitudes = parts.amplitudes[channel].tolist()
        for band, signal in enumerate(parts.get_band_signals(channel)):
            if not (value := amplitudes[band]):
                continue
            low, high = edges[band : band + 2]
            reference = float(self.summary.amplitudes[alternative, channel, band])
            description = (
                f"{name} {_format_range(low, high, self.frequency_unit)} has an RMS of "
                f"{self._describe_contrast(value, reference, channel, alternative)}"
            )
            finding = Finding("band", 0, description, name, low, high, value, reference)
            yield finding, add_to_channel(signal / value * (reference - value))

    def _replace_moments(self, case: np.ndarray, channel: int) -> Iterator[Perturbation]:
        """Cross-fade each moment, in all channels, with other parts of the case. `channel` is only described."""
        length = case.shape[1]
        filled = case.copy()
        interpolate_missing_in_place(filled)
        donors = [np.roll(filled, round(shift * length), axis=1) for shift in _DONOR_SHIFTS]
        name = self.channel_names[channel]
        mean, std = map(float, compute_mean_std(filled[channel]))
        steps = np.arange(length)
        for moment in np.array_split(steps, min(_MOMENT_COUNT, length)):
            weights = np.clip(2 - 2 * np.abs(steps - moment.mean()) / len(moment), 0, 1)
            low, high = (float(step / (self.rate or 1)) for step in (moment[0], moment[-1] + 1))
            value = float(np.hypot(*compute_mean_std(filled[channel, moment] - mean)))
            description = (
                f"{_format_range(low, high, self.time_unit)}, {name} deviates from its mean by "
                f"an RMS of {self._format_value(value, channel)}, against {self._format_value(std, channel)} overall"
            )
            finding = Finding("moment", 0, description, name, low, high, value, std)
            yield finding, [case * (1 - weights) + donor * weights for donor in donors]

    def _measure_importances(self, explanation: Explanation, perturbations: list[Perturbation]) -> list[Finding]:
        cases = as_cases([explanation.case, *(case for _, cases in perturbations for case in cases)])
        scores = self._model._compute_scores(cases)["scores"]
        margins = scores[:, explanation.code] - scores[:, explanation.alternative]
        decreases = np.split(margins[0] - margins[1:], np.cumsum([len(cases) for _, cases in perturbations]))
        return [
            replace(finding, importance=float(decrease.mean()))
            for (finding, _), decrease in zip(perturbations, decreases, strict=False)
        ]

    def _explain_case(self, case: np.ndarray, probabilities: np.ndarray) -> Explanation:
        code, alternative = np.argsort(-probabilities, kind="stable")[:2].tolist()
        explanation = Explanation(case, code, float(probabilities[code]), alternative)
        parts = BandDecomposition.from_case(case, self.summary.band_edges)
        ranked = self._rank_channels(parts, alternative)
        channels = ranked[~np.isnan(case).all(axis=1)[ranked]][:_MAX_PERTURBED_CHANNELS].tolist()
        findings = []
        if len(channels) > 1:
            findings = self._measure_importances(explanation, [self._remove_channel(case, index) for index in channels])
            channels = [channels[rank] for rank in np.argsort([-item.importance for item in findings], kind="stable")]
        perturbations = list(self._replace_moments(case, channels[0]))
        for channel in channels[:_MAX_BAND_CHANNELS]:
            perturbations += self._equalize_bands(case, parts, channel, alternative)
        findings += self._measure_importances(explanation, perturbations)

        findings.sort(key=lambda finding: -finding.importance)
        reported = self._find_examples(case)
        for kind in ("channel", "level", "band", "moment"):
            important = [item for item in findings if item.kind == kind and item.importance >= _MIN_IMPORTANCE]
            reported += important[:_MAX_FINDINGS_PER_KIND]
        return replace(explanation, channels=channels, findings=reported)

    def explain_cases(self, X: SeriesInput) -> list[Explanation]:
        cases: Cases = self._model._validate_cases(X)
        explanations = []
        probabilities = self._model.predict_proba(X)
        with track_progress("Explaining", len(cases)) as advance:
            for row, case_probabilities in enumerate(probabilities):
                with hide_progress():
                    explanations.append(self._explain_case(cases[row].astype(np.float64), case_probabilities))
                advance(1)
        return explanations


def format_significant(value: float, digits: int = 3) -> str:
    """Return `value` with this many significant `digits`, and without an exponent."""
    return np.format_float_positional(value, precision=digits, fractional=False, trim="-")


def _format_range(low: float, high: float, unit: str) -> str:
    return f"from {format_significant(low)} to {format_significant(high)} {unit}"


def explain_predictions(model: FittedClassifier, X: SeriesInput) -> pl.DataFrame:
    """Return the reasons for a classifier's prediction of each case. `model.explain_predictions(X)` does the same.

    Each case costs about 60 predictions, so select the cases of interest first, as in `data[[17]]`.

    Parameters
    ----------
    model : classifier
        A fitted tschorus classifier.
    X : Dataset, array-like or list of arrays
        The cases, in any layout that `model` accepts.

    Returns
    -------
    polars.DataFrame
        One row per reason. The columns id, start, end, index (in `X`), label, probability and alternative (the second
        most probable class) describe the case. `kind` is "example", "channel", "level", "band" or "moment", and
        `description` states the reason in words. `importance` is an example's similarity, and otherwise the part of
        the score margin over the alternative that depends on the reason. `channel`, `low` and `high` locate it, in Hz
        or in seconds from the start of the case. `value` and `reference` are in the unit of the channel. `example` is
        an index into the training data, and `example_label` its label.

    Raises
    ------
    InputError
        If `X` is invalid, or `model` is not a classifier or was saved by an earlier release.
    """
    explanations = Explainer(model).explain_cases(X)
    rows = np.repeat(np.arange(len(explanations)), [len(explanation.findings) for explanation in explanations])
    classes = to_series(model.classes_)
    table = build_indexed_table(as_dataset(X), rows).with_columns(
        label=classes.gather([explanations[row].code for row in rows]),
        probability=pl.Series([explanations[row].probability for row in rows]),
        alternative=classes.gather([explanations[row].alternative for row in rows]),
    )
    findings = [finding for explanation in explanations for finding in explanation.findings]
    return table.hstack(pl.DataFrame(findings))
