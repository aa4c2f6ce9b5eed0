"""The data argument and the reading options of the commands. `tschorus.data.settings` declares the options."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tschorus.cli.options import OptionGroup
from tschorus.data.settings import OPTION_SPECS

DataArgument = Annotated[
    list[Path],
    Argument(
        help="Files, directories, zips or globs of recordings: CSV, Parquet, WAV, Excel, MATLAB, EDF, TDMS or LabVIEW. "
        "Or one .ts, .arff, UCR text, .npy or .npz file."
    ),
]


def _build_option_group(is_training_only: bool) -> OptionGroup:
    return {
        name: (spec.command_line_type, spec.help)
        for name, spec in OPTION_SPECS.items()
        if spec.is_training_only == is_training_only
    }


# The options that may differ between a model's training files and the files that it is applied to.
FILE_OPTIONS = _build_option_group(is_training_only=False)
READING_OPTIONS = _build_option_group(is_training_only=True) | FILE_OPTIONS
