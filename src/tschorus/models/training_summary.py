"""What a classifier keeps about its training cases in order to explain its predictions. It keeps no series."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from tschorus._utils.arrays import compute_mean_std, z_normalize
from tschorus.data.cases import Cases, interpolate_missing_in_place
from tschorus.data.dataset import Dataset
from tschorus.data.groups import group_rows_by_key

_PROFILE_CASES_PER_CLASS = 9
_MAX_BANDS = 16
_MIN_BAND_EDGE = 1 / 512  # in cycles per step


@dataclass(frozen=True)
class BandDecomposition:
    """A case's mean, and the cosine transform of its deviations from the mean, split into frequency bands."""

    means: np.ndarray  # (channels,)
    stds: np.ndarray
    coefficients: np.ndarray  # (channels, time), of the z-normalized case
    masks: np.ndarray  # (bands, time)

    @classmethod
    def from_case(cls, case: np.ndarray, band_edges: np.ndarray) -> Self:
        series = case.astype(np.float64)
        interpolate_missing_in_place(series)
        frequencies = np.arange(series.shape[1]) / (2 * series.shape[1])
        masks = (frequencies > band_edges[:-1, None]) & (frequencies <= band_edges[1:, None])
        return cls(*compute_mean_std(series.T), scipy.fft.dct(z_normalize(series), norm="ortho"), masks)

    @property
    def amplitudes(self) -> np.ndarray:
        """The `(channels, bands)` root mean square, in the unit of each channel."""
        return self.stds[:, None] * np.sqrt(np.square(self.coefficients) @ self.masks.T / self.masks.shape[1])

    def get_band_signals(self, channel: int) -> np.ndarray:
        """Return `(bands, time)` series whose sum is the channel minus its mean."""
        return self.stds[channel] * scipy.fft.idct(self.coefficients[channel] * self.masks, norm="ortho")


def _format_locations(X: Any, rows: np.ndarray) -> tuple[str, ...]:
    if not isinstance(X, Dataset) or X.ids is None:
        return tuple(f"case {row}" for row in rows)
    ids = np.asarray(X.ids)[rows]
    if X.starts is None or X.settings.window is None:
        return tuple(map(str, ids))
    return tuple(f"{name} at {start}" for name, start in zip(ids, np.asarray(X.starts)[rows], strict=True))


@dataclass(frozen=True)
class TrainingSummary:
    # One entry for each landmark of the model's descriptor space.
    rows: np.ndarray  # in the training data
    codes: np.ndarray
    locations: tuple[str, ...]
    # Medians over a few cases of each class.
    band_edges: np.ndarray  # in cycles per step
    levels: np.ndarray  # (classes, channels)
    amplitudes: np.ndarray  # (classes, channels, bands)

    @classmethod
    def fit(cls, X: Any, rows: np.ndarray, cases: Cases, codes: np.ndarray, landmarks: np.ndarray) -> Self:
        """`cases` and `codes` are those at `rows` of `X`, and `landmarks` are indices into `cases`."""
        length = float(np.median(cases.lengths))
        # Edges are whole numbers of cycles per case, so that no band is empty.
        cycles = np.unique(np.geomspace(max(1, _MIN_BAND_EDGE * length), max(1, length / 2), _MAX_BANDS)[:-1].round())
        band_edges = np.array([0, *cycles[cycles < length / 2] / length, 0.5])
        levels, amplitudes = [], []
        for class_rows in group_rows_by_key(codes):
            sample = class_rows[:: -(-len(class_rows) // _PROFILE_CASES_PER_CLASS)]
            profiles = []
            for same_length in group_rows_by_key(cases.lengths[sample]):
                # The channels of all cases of one length are decomposed in one call.
                parts = BandDecomposition.from_case(np.vstack([cases[row] for row in sample[same_length]]), band_edges)
                profiles.append(np.column_stack([parts.means, parts.amplitudes]))
            by_case = np.vstack(profiles).reshape(len(sample), cases.n_channels, -1)
            median = np.sort(by_case, axis=0)[len(sample) // 2]
            levels.append(median[:, 0])
            amplitudes.append(median[:, 1:])
        locations = _format_locations(X, rows[landmarks])
        return cls(rows[landmarks], codes[landmarks], locations, band_edges, np.array(levels), np.array(amplitudes))
