"""Gives all recordings the same channels, in the same order."""

from collections.abc import Sequence
from dataclasses import replace

from tschorus.data.columns import find_name, format_list, normalize_name
from tschorus.data.recordings import Recording
from tschorus.data.units import match_channel
from tschorus.errors import InputError

_CHANNEL_MISMATCH_HINT = (
    "Choose the channels with `channels`, leave files out with `exclude`, "
    "or, if the files are sensors of one recording, join them with `sensor`."
)


def _resolve_requested_channels(reference: Recording, requested: Sequence[str]) -> tuple[str, ...]:
    """Each requested name may be a channel, a sensor, or a column that several sensors have."""
    available = dict.fromkeys(reference.channels)
    channels = []
    for name in requested:
        if exact_match := match_channel(name, available):
            channels.append(exact_match)
        else:
            key = normalize_name(name)
            matches = [channel for channel in available if key in map(normalize_name, channel.split(".", 1))]
            channels += matches or [find_name(name, available, "channel", str(reference.id))]
    return tuple(dict.fromkeys(channels))


def _reorder_channels(
    recording: Recording, channels: tuple[str, ...], reference: Recording, allow_extra: bool
) -> Recording:
    if recording.channels == channels:
        return recording
    available = dict.fromkeys(recording.channels)
    matches = []
    for channel in channels:
        match = match_channel(channel, available)
        if match is None:
            raise InputError(
                f"{recording.id} has no channel {channel!r}, which {reference.id} has. "
                f"It has: {format_list(recording.channels)}. {_CHANNEL_MISMATCH_HINT}"
            )
        matches.append(match)
    extra = sorted(available.keys() - matches)
    if extra and not allow_extra:
        raise InputError(
            f"{recording.id} has a channel {extra[0]!r} that {reference.id} lacks. {_CHANNEL_MISMATCH_HINT}"
        )
    return replace(recording.select_channels(matches), channels=channels)


def unify_channels(recordings: list[Recording], requested: Sequence[str] | None) -> list[Recording]:
    """Return `recordings` with the `requested` channels, or else with those of the first recording."""
    reference = recordings[0]
    channels = reference.channels
    if requested and channels:
        channels = _resolve_requested_channels(reference, requested)
    return [_reorder_channels(recording, channels, reference, allow_extra=bool(requested)) for recording in recordings]


def check_channel_order(recordings: list[Recording]) -> None:
    """Raise `InputError` if two recordings have the same channels in different orders.

    A model without channel names uses channels by position, so one file must not determine the order of another.
    """
    reference = recordings[0]
    for recording in recordings:
        if recording.channels != reference.channels and sorted(recording.channels) == sorted(reference.channels):
            raise InputError(
                f"{reference.id} and {recording.id} have their channels in different orders, and the model has no "
                "channel names. Give the training order with `channels`."
            )
