"""Device profiles: how each supported device lays out its export. The reading stages name no device themselves."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """The profile of one device's text export. Append an instance to `DEVICES` to support the device.

    Regular expressions are case-insensitive, and `^` and `$` match at each line.

    Parameters
    ----------
    name : str
        The name shown in notes.
    signature : str
        Regular expression that matches at the start of this device's files, and of no others.
    preamble : str, default=""
        Regular expression that matches everything above the table. By default the header rows are inferred.
    interruptions : str or None, default=None
        Regular expression for text below the table's first line that is not data, such as a comment.
    block_settings : str or None, default=None
        Regular expression that captures a key and a value of a repeated header, which must be equal in all blocks.
    columns : tuple of str, default=()
        Column names for a table without a header. They are repeated to fill its width.
    ignored : str or None, default=None
        Regular expression for the names of columns that are not signals.
    time : str or None, default=None
        Regular expression for the name of the time column.
    time_unit : str or None, default=None
        Unit of the time column, such as "ms".
    rate : str or None, default=None
        Regular expression that captures the sampling rate in Hz from the start of the file.
    interval : str or None, default=None
        Regular expression that captures the sampling interval in seconds, as an alternative to `rate`.
    interval_scale : float, default=1
        The factor that converts the captured interval to seconds.
    start : str or None, default=None
        Regular expression that captures the start time, as a Unix time or as the fields of a date.
    evenly_sampled : bool, default=False
        Whether the stated rate takes precedence over the time column.
    pauses : tuple of (str, str) or None, default=None
        The relative path of a log file, and a regular expression that captures each time at which recording paused.
    file_name : str or None, default=None
        Regular expression for a file's stem. The group `sensor` captures the sensor, and the group `recording` captures
        the part that the files of one recording share.
    sidecar_files : tuple of str, default=()
        Glob patterns of sidecar files to skip, relative to the directory of the signal files.
    """

    name: str
    signature: str
    preamble: str = ""
    interruptions: str | None = None
    block_settings: str | None = None
    columns: tuple[str, ...] = ()
    ignored: str | None = None
    time: str | None = None
    time_unit: str | None = None
    rate: str | None = None
    interval: str | None = None
    interval_scale: float = 1
    start: str | None = None
    evenly_sampled: bool = False
    pauses: tuple[str, str] | None = None
    file_name: str | None = None
    sidecar_files: tuple[str, ...] = ()


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def search_text(pattern: str | None, text: str) -> re.Match[str] | None:
    return None if pattern is None else re.search(pattern, text, re.IGNORECASE | re.MULTILINE)


def match_start(pattern: str, text: str) -> re.Match[str] | None:
    return re.match(pattern, text, re.IGNORECASE | re.MULTILINE)


_NUMBER = r"([-+]?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?)"
_DOTTED_NUMBER = r"([-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_E4_START = r"1\d{9}(?:[.,]\d+)?|1\.\d+e\+?0?9|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
_E4_RATE = r"[1-9]\d{0,2}(?:[.,]\d+)?(?:e\+?0?[0-2])?"
_PADDING = r'[ \t",;]'
_BIOPAC_HEADER = r"(.*\n){0,5}?\S+ msec/sample\W*\n\d+ channels?\W*\n(.*\n)*?(?=(\w+[\t,])?CH\d+([\t,]CH\d+)*[\t,]?\n)"
# LabChart's key "ChannelTitle=" serves as the name of the time column, so the rows must be as wide as its line.
_LABCHART_WIDTHS = "|".join(
    rf"(\t[^\t\n]+){{{count}}}\t?\n(\w+=.*\n)*[^\t\n=]+(\t[^\t\n#]+){{{count}}}[\t\n]" for count in range(1, 33)
)


def _build_empatica_e4_profile(*columns: str) -> Device:
    """The first row repeats the start time, and the second the rate, once per column."""
    repeat_count = len(columns) - 1
    title = rf"(?:{_PADDING}*+(?:[^\d\n].*)?\n){{0,8}}?{_PADDING}*"
    start_row = rf"({_E4_START})(?:{_PADDING}+(?:{_E4_START})){{{repeat_count}}}{_PADDING}*\n"
    rate_row = rf"({_E4_RATE})(?:{_PADDING}+{_E4_RATE}){{{repeat_count}}}{_PADDING}*\n"
    header_rows = rf"{title}{start_row}(?:{_PADDING}|\n)*{rate_row}"
    return Device(
        "Empatica E4",
        signature=header_rows,
        preamble=header_rows,
        columns=columns,
        start=rf"^{_PADDING}*({_E4_START})",
        rate=rf"^{_PADDING}*(?:{_E4_START}).*\n(?:{_PADDING}|\n)*({_E4_RATE})",
        sidecar_files=("IBI.csv", "tags.csv", "info.txt"),
    )


DEVICES = [
    Device(
        "Sensor Logger",
        signature=r'"?time"?[,;\t]"?seconds_elapsed\b',
        time="time",
        ignored=r"seconds_elapsed|.*accuracy",
        sidecar_files=(
            "*Metadata.csv",
            "Annotation.csv",
            "Activity.csv",
            "Battery*.csv",
            "Bluetooth*.csv",
            "Brightness.csv",
            "Network.csv",
            "Tags.csv",
            "WiFi.csv",
        ),
    ),
    Device(
        "phyphox",
        signature=r'"Time \(s\)"[,;\t]"[^"\n]+\([^"\n]+\)"',
        ignored=r".* accuracy \(.*\)",
        pauses=("meta/time.csv", rf'^"PAUSE"[,;\t]{_NUMBER}'),
        sidecar_files=("meta/*.csv",),
    ),
    Device(
        "MetaWear",
        signature=r'"?epoch? \(ms\)"?[,;\t]"?time',
        time=r"epoch? \(ms\)",
        ignored=r"time(stamp)? \(.*\)|elapsed \(s\)",
        file_name=r"(?P<recording>.*_[0-9a-f]{12})_(?P<sensor>[a-z ]+)(_[\d.]+(hz)?)*",
    ),
    Device(
        "Xsens DOT",
        signature=r"(?!//)(.*\n){0,20}?PacketCounter[,;] ?SampleTimeFine",
        ignored=r"packetcounter|status",
        time="sampletimefine",
        time_unit="us",
        start=r"^StartTime:\W*(\d{4})-(\d\d)-(\d\d)[_ ](\d\d):(\d\d):(\d\d)(?:[_.](\d+))?",
        file_name=r"(?P<sensor>.+?)(_[0-9a-f]{12})?_(?P<recording>\d{8}_\d{6})(_\d+)?",
    ),
    _build_empatica_e4_profile("x", "y", "z"),
    _build_empatica_e4_profile("value"),
    Device(
        "OpenBCI",
        signature=r'"?%OpenBCI',
        preamble=r'("?%.*\n)+',
        interruptions=r"^%.*",
        ignored=r"sample index|other.*|not used.*|(analog|digital|marker) channel.*|timestamp \(formatted\)",
        time="timestamp",
        rate=rf"%Sample Rate = {_NUMBER}",
        evenly_sampled=True,  # the timestamps are arrival times of packets
        sidecar_files=("BrainFlow-RAW*",),
    ),
    Device(
        "LabVIEW",
        signature="LabVIEW Measurement",
        preamble=r"(.*\n)*?(?=X_Value)|((.*\n)*?\*\*\*End_of_Header.*\n){2}",
        interruptions=r"^(?!nan|inf)[a-z*].*",  # each segment may repeat the headers
        ignored=r"comment|x_value.*",
        time="x_value",
        time_unit="s",
        interval=rf"^Delta_X(?:[\t;]{_NUMBER}|,{_DOTTED_NUMBER})",
        start=r"^Date\W(\d{4})/(\d\d)/(\d\d).*\nTime\W(\d\d):(\d\d):(\d\d)(?:[.,](\d+))?.*\n(?!\*)",
    ),
    Device(
        "Mind Monitor",
        signature=r"TimeStamp,Delta_TP9,",
        interruptions=r"^[^,\n]*,{4,}/.*",  # events, such as blinks, have rows of their own
        ignored=r"headbandon|hsi_.*|elements",
    ),
    Device(
        "LabChart",
        signature=rf"Interval=(.*\n){{1,6}}?ChannelTitle=({_LABCHART_WIDTHS})",
        preamble=r"(.*\n)*?(?=ChannelTitle=)",
        interruptions=r"^\w+=.*|\t#[*\d].*",
        block_settings=r"^(ChannelTitle|Range|UnitName)=(.*)",
        time="channeltitle=",
        time_unit="s",
    ),
    Device(  # exported without times, or with dates, so that the titles do not align with the columns
        "LabChart",
        signature=r"Interval=(.*\n){1,6}?ChannelTitle=",
        preamble=r"(\w+=.*\n)+",
        interruptions=r"\t#[*\d].*",
        interval=rf"^Interval=\t{_NUMBER} s",
    ),
    Device(
        "BIOPAC",
        signature=_BIOPAC_HEADER,
        preamble=_BIOPAC_HEADER,
        interruptions=r"\A[\t,]?(\d+( samples)?)([\t,]\1)*[\t,]?\r?$",  # the sample count of each channel
        time=r"millisec|sec|min|hrs",
        interval=rf"^{_NUMBER} msec/sample",
        interval_scale=1e-3,
        evenly_sampled=True,  # the times are rounded
    ),
    Device(  # DS1000Z series: the header's second row has the start and the interval
        "Rigol",
        signature=r"X,(CH\d,)+Start,Increment",
        ignored=r"x|start|increment|unnamed.*",
        interval=rf"^Sequence,(?:[^,\n]*,)*{_DOTTED_NUMBER},?$",
    ),
    Device(  # TDS and TBS1000 series: settings in the columns left of the samples
        "Tektronix",
        signature=r'"?Record Length"?,.*\n"?Sample Interval',
        columns=("setting", "setting value", "setting unit", "time", "value", "end"),
        ignored=r"(setting|end).*",
        time="time",
        time_unit="s",
        interval=rf'^"?Sample Interval"?, *{_DOTTED_NUMBER}',
        evenly_sampled=True,
        file_name=r"(?P<recording>.+?)_?(?P<sensor>ch\d|mth)",
    ),
    Device(  # DPO, MDO and MSO series: settings above the samples
        "Tektronix",
        signature=r"Model,(.*\n){1,30}?Sample Interval,",
        time="time",
        time_unit="s",
        evenly_sampled=True,  # the times are often rounded
        file_name=r"(?P<recording>.+?)_?(?P<sensor>ch\d|math\d?)",
    ),
]


def detect_device(head: str) -> Device | None:
    """Return the profile that matches `head`, the start of a file, or None."""
    head = normalize_newlines(head)
    return next((device for device in DEVICES if match_start(device.signature, head)), None)
