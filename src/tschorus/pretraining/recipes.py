"""The registry of pretraining recipes."""

from pathlib import Path

from tschorus.errors import InputError
from tschorus.pretraining.chorustic import ChorusRun
from tschorus.pretraining.pyramid import PyramidRun
from tschorus.pretraining.run import PretrainingRun
from tschorus.pretraining.ts2vec_fm import TS2VecFMRun

_RUNS: dict[str, type[PretrainingRun]] = {"ts2vec-fm": TS2VecFMRun, "pyramid": PyramidRun, "chorustic": ChorusRun}


def start_run(model: str, preset: str, output_directory: Path, seed: int = 0, device: str = "auto") -> PretrainingRun:
    if model not in _RUNS:
        raise InputError(f"There is no recipe for the model {model!r}. Choose from {', '.join(_RUNS)}.")
    run_type = _RUNS[model]
    if preset not in run_type.PRESETS:
        raise InputError(f"{model} has no preset {preset!r}. Choose from {', '.join(run_type.PRESETS)}.")
    return run_type(run_type.PRESETS[preset], output_directory, seed, device)
