"""The exception for invalid input, and the recognition of errors that users can fix."""


class InputError(ValueError):
    """Raised when data, a file or a parameter is invalid.

    The message gives the location and the cause, and names parameters in backticks. This is a subclass of `ValueError`.
    """


def create_missing_extra_error(feature: str, extra: str) -> InputError:
    return InputError(f"{feature} needs the extra `{extra}`. In your clone of tschorus, run: pip install '.[{extra}]'")


# PyTorch and onnxruntime do not raise MemoryError, so their errors are recognised by these phrases.
_OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "out of memory", "bad_alloc", "bad allocation", "failed to allocate")
OUT_OF_MEMORY_MESSAGE = (
    "There is not enough memory: the job is over the limit of this process. "
    "Use fewer cases, a larger `step`, or fewer `channels`."
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, InputError):
        return False
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES)
