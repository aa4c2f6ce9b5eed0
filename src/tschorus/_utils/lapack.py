"""Cholesky routines that release the GIL. `scipy.linalg` holds it, so its factorizations cannot run in parallel.

They call the same LAPACK through `scipy.linalg.cython_lapack`. Matrices are float32 or float64 in Fortran order, and
only their lower triangle is read and written.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

_PREFIXES = {np.dtype(np.float32): "s", np.dtype(np.float64): "d"}
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def _load_routine(name: str, argument_count: int) -> Callable[..., None]:
    from scipy.linalg import cython_lapack

    capsule = cython_lapack.__pyx_capi__[name]
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)
    return prototype(_get_capsule_pointer(capsule, _get_capsule_name(capsule)))


def _call_routine(name: str, matrix: np.ndarray, right_sides: np.ndarray | None = None) -> bool:
    """Call a routine with the arguments `(uplo, n, [nrhs], a, lda, [b, ldb], info)`, and return whether it succeeds."""
    assert matrix.flags.f_contiguous
    assert matrix.shape == (len(matrix), len(matrix))
    # On a little-endian machine, these integers are valid for both the 32-bit and the 64-bit interface.
    size, status = ctypes.byref(ctypes.c_int64(len(matrix))), ctypes.c_int64()
    arguments = [matrix.ctypes.data, size]
    if right_sides is not None:
        arguments = [ctypes.byref(ctypes.c_int64(right_sides.shape[1])), *arguments, right_sides.ctypes.data, size]
    _load_routine(_PREFIXES[matrix.dtype] + name, len(arguments) + 3)(b"L", size, *arguments, ctypes.byref(status))
    return status.value == 0


def factorize_in_place(matrix: np.ndarray) -> bool:
    """Overwrite `matrix` with its Cholesky factor. Return False if it is not positive definite."""
    return _call_routine("potrf", matrix)


def solve_factorized(factor: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    """Return the solution for `(rows, columns)` `right_sides`, in the dtype of the Cholesky `factor`."""
    assert len(right_sides) == len(factor)
    solution = np.array(right_sides, dtype=factor.dtype, order="F")
    _call_routine("potrs", factor, solution)
    return solution


def invert_factorized_in_place(factor: np.ndarray) -> np.ndarray:
    """Overwrite a Cholesky `factor` with the lower triangle of the inverse of its matrix, and return it."""
    _call_routine("potri", factor)
    return factor
