"""A growable array that numeric columns are read into, batch by batch."""

import mmap

import numpy as np

from tschorus._utils import limits

_MIN_MAPPED_BYTES = 1 << 22  # the number of memory maps per process is limited


def _allocate_lazily(column_count: int, row_count: int) -> np.ndarray:
    """Like `np.empty`, but without NumPy's request for huge pages, which double the time in virtual machines."""
    byte_count = 8 * column_count * row_count
    if byte_count < _MIN_MAPPED_BYTES:
        return np.empty((column_count, row_count))
    limits.check_memory(byte_count, "The table being read")
    return np.frombuffer(mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY)).reshape(column_count, row_count)


class RowBuffer:
    """A float64 array of shape `(columns, rows)` that grows by rows.

    It over-allocates, because pages that are never written use no memory, whereas reallocation copies all values.
    """

    def __init__(self, column_count: int, estimated_row_count: int) -> None:
        self._values = _allocate_lazily(column_count, estimated_row_count * 5 // 4)
        self._row_count = 0

    @property
    def filled(self) -> np.ndarray:
        """A view of the rows appended so far."""
        return self._values[:, : self._row_count]

    def append(self, columns: list[np.ndarray], row_count: int) -> np.ndarray:
        """Append `row_count` rows, and return a view of them."""
        if self._row_count + row_count > self._values.shape[1]:
            larger = _allocate_lazily(len(self._values), 2 * self._row_count + row_count)
            larger[:, : self._row_count] = self.filled
            self._values = larger
        block = self._values[:, self._row_count : self._row_count + row_count]
        for index, column in enumerate(columns):
            block[index] = column
        self._row_count += row_count
        return block
