"""Type aliases for public signatures. Their values are evaluated lazily, so importing them costs nothing."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import polars as pl
    from numpy.typing import ArrayLike

    from tschorus.data.dataset import Dataset

type FilePath = str | os.PathLike[str]
type Frame = pl.DataFrame | pl.LazyFrame | pd.DataFrame
# One file, directory, zip or glob; several of those; or one frame.
type Source = FilePath | Sequence[FilePath] | Frame
# A label table, labels by recording id, or one label per recording or row.
type LabelInput = FilePath | Frame | Mapping[Hashable, Hashable] | ArrayLike
# (cases, channels, time), (cases, time), a list of (channels, time) arrays, a frame or a Dataset.
type SeriesInput = ArrayLike | Sequence[ArrayLike] | Frame | Dataset
# The value of any option of `tschorus.read`.
type ReadOptionValue = FilePath | float | Sequence[str] | ArrayLike | Frame | None
type ClassWeight = Literal["balanced"] | Mapping[Hashable, float] | None
type RandomState = int | np.random.RandomState | None
