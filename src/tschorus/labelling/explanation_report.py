"""The HTML report of `tschorus predict --report`: the reasons for a few of a classifier's predictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tschorus._utils.typing import FilePath
from tschorus.data.dataset import Dataset
from tschorus.evaluation.report.charts import Axis, format_case_location, write_page
from tschorus.evaluation.report.signal_charts import Chart, LabelledAxis, Mark, build_lanes
from tschorus.labelling.explanation import Explainer, Explanation, format_significant
from tschorus.models.training_summary import BandDecomposition

_MAX_CASES = 12
_MIN_UNCERTAIN_CASES = 3
_MAX_CHANNELS = 4
_BANDS_PER_TICK = 2


@dataclass(frozen=True)
class _Spectrum:
    channel: str
    x_axis: LabelledAxis
    y_axis: LabelledAxis
    bars: list[tuple[float, float, bool]]  # each band's normalized amplitude and reference, and whether it decided


def _select_rows(probabilities: np.ndarray) -> np.ndarray:
    """Return all rows, or if they are many, the most confident of each predicted class and the least confident."""
    if len(probabilities) <= _MAX_CASES:
        return np.arange(len(probabilities))
    order = np.argsort(-probabilities.max(axis=1), kind="stable")
    _, first_ranks = np.unique(probabilities.argmax(axis=1)[order], return_index=True)
    confident = order[np.sort(first_ranks)[: _MAX_CASES - _MIN_UNCERTAIN_CASES]].tolist()
    return np.array(list(dict.fromkeys([*confident, *order[::-1][:_MAX_CASES].tolist()]))[:_MAX_CASES])


def _build_spectrum(explainer: Explainer, explanation: Explanation) -> _Spectrum:
    """Chart the channel of the most important band, or else the most important channel."""
    summary = explainer.summary
    bands = [finding for finding in explanation.findings if finding.kind == "band"]
    channel = explainer.channel_names.index(str(bands[0].channel)) if bands else explanation.channels[0]
    name = explainer.channel_names[channel]
    values = BandDecomposition.from_case(explanation.case[[channel]], summary.band_edges).amplitudes[0]
    references = summary.amplitudes[explanation.alternative, channel]
    axis = Axis(0, 1.05 * max(values.max(), references.max()) or 1)
    edges = (summary.band_edges * (explainer.rate or 1)).tolist()
    ticks = [(format_significant(edge, 2), index / len(values)) for index, edge in enumerate(edges)]
    decisive_edges = {finding.low for finding in bands if finding.channel == name}
    is_decisive = [edge in decisive_edges for edge in edges[:-1]]
    return _Spectrum(
        name,
        LabelledAxis(f"frequency ({explainer.frequency_unit})", ticks[::_BANDS_PER_TICK]),
        LabelledAxis(f"RMS ({explainer.units[channel] or 'unit of the channel'})", axis.ticks),
        list(zip(axis.normalize(values).tolist(), axis.normalize(references).tolist(), is_decisive, strict=True)),
    )


def _build_chart(explainer: Explainer, explanation: Explanation, caption: str) -> Chart:
    length = explanation.case.shape[1]
    duration = length / (explainer.rate or 1)
    marks = [
        Mark(finding.low / duration, (finding.high - finding.low) / duration)
        for finding in explanation.findings
        if finding.kind == "moment" and finding.low is not None and finding.high is not None
    ]
    channels = explanation.channels[:_MAX_CHANNELS]
    (lanes,) = build_lanes([explanation.case], channels, explainer.channel_names, explainer.units)
    return Chart(caption, lanes, LabelledAxis.from_steps(0, length, explainer.rate), marks)


def write_explanation_report(model: Any, data: Dataset, path: FilePath) -> None:
    """Write the report for the classifier `model` on `data`."""
    explainer = Explainer(model)

    def build_context() -> dict[str, Any]:
        rows = _select_rows(model.predict_proba(data))
        sections = [
            {
                "label": model.classes_[explanation.code],
                "probability": explanation.probability,
                "alternative": model.classes_[explanation.alternative],
                "findings": explanation.findings,
                "chart": _build_chart(explainer, explanation, format_case_location(data, row)),
                "spectrum": _build_spectrum(explainer, explanation),
            }
            for row, explanation in zip(rows.tolist(), explainer.explain_cases(data[rows]), strict=True)
        ]
        return {"n_cases": len(data), "sections": sections}

    write_page("explanation.html.jinja", build_context, path)
