"""WAV files, as channels scaled to ±1."""

import io
import warnings

import numpy as np

from tschorus._utils import limits
from tschorus.data.settings import ReadSettings
from tschorus.errors import InputError
from tschorus.io.formats.frames import build_array_table
from tschorus.io.formats.source_file import SourceFile, translate_read_errors
from tschorus.io.formats.table import Table, TableMetadata

# A writer that cannot seek, as on a pipe, stores the length as zero or as a value of about this size.
_PLACEHOLDER_LENGTH = 0x7FFF_0000
_CODEC_NAMES = {2: "ADPCM", 6: "A-law", 7: "mu-law", 0x11: "IMA ADPCM", 0x31: "GSM", 0x55: "MP3"}


def _parse_uint(field: bytes) -> int:
    return int.from_bytes(field, "little")


def _repair_lengths(content: bytes, file: SourceFile) -> bytes:
    """Return `content` with any placeholder lengths replaced by the actual lengths.

    Raise InputError if the samples are compressed, or fewer than the header declares.
    """
    offset = 12
    frame_size = 0
    while content.startswith(b"RIFF") and offset + 8 <= len(content):
        chunk_id = content[offset : offset + 4]
        length = _parse_uint(content[offset + 4 : offset + 8])
        body_offset = offset + 8
        if chunk_id == b"fmt ":
            frame_size = _parse_uint(content[body_offset + 12 : body_offset + 14])
            if codec := _CODEC_NAMES.get(_parse_uint(content[body_offset : body_offset + 2])):
                raise InputError(f"{file} is compressed with {codec}. Convert it to a PCM or floating-point WAV file.")
        if chunk_id == b"data":
            available_bytes = len(content) - body_offset
            if available_bytes < length < _PLACEHOLDER_LENGTH:
                raise InputError(
                    f"{file} is truncated: it has {available_bytes:,} of {length:,} bytes of samples. "
                    "Export it again, or skip it with `exclude`."
                )
            if length == 0 or length > available_bytes:
                length = available_bytes - available_bytes % frame_size
                file_length = (body_offset + length - 8).to_bytes(4, "little")
                return b"".join(
                    [
                        b"RIFF",
                        file_length,
                        content[8 : body_offset - 4],
                        length.to_bytes(4, "little"),
                        content[body_offset:][:length],
                    ]
                )
            break
        offset = body_offset + length + length % 2
    return content


def read_wav(file: SourceFile, settings: ReadSettings) -> list[Table]:
    from scipy.io import wavfile

    with translate_read_errors(file, "WAV"), warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # tags and other non-audio chunks
        warnings.filterwarnings("error", "Reached EOF prematurely")
        rate, samples = wavfile.read(io.BytesIO(_repair_lengths(file.read_bytes(), file)))
        limits.INPUT_VALUES.check(samples.size, file)
        values = np.atleast_2d(samples.T).astype(np.float64, order="C")
    if not values.size or not rate:
        raise InputError(f"{file} has no samples.")
    if samples.dtype.kind != "f":  # make the values independent of the bit depth
        full_scale = 2.0 ** (8 * samples.itemsize - 1)
        zero_level = full_scale if samples.dtype.kind == "u" else 0
        values -= zero_level
        values /= full_scale
    columns = [(f"channel_{number}", channel) for number, channel in enumerate(values, start=1)]
    return [build_array_table(str(file), columns, TableMetadata(has_only_signals=True, rate=float(rate)))]
