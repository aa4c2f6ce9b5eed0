"""The `pretrain` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tschorus.cli.options import DeviceOption, add_option_groups, print_result


@add_option_groups()
def pretrain(
    model: Annotated[str, Argument(help="ts2vec-fm, chorustic, or pyramid (the default model's encoder).")],
    *,
    preset: Annotated[
        str, Option(help="smoke (seconds), shipped (made the packaged weights) or paper (needs a GPU).")
    ] = "shipped",
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The run directory. A rerun resumes it. Default: pretraining/MODEL-PRESET."),
    ] = None,
    stage: Annotated[str | None, Option(help="Run only this stage and its prerequisites. Default: the last.")] = None,
    random_state: Annotated[int, Option("--random-state", "--seed", min=0, help="The random seed.")] = 0,
    device: DeviceOption = "auto",
) -> None:
    """Train a network on synthetic data, and print the path of its weights."""
    from tschorus.networks.engine.runtime import require_torch

    require_torch("Pretraining")
    from tschorus.pretraining.recipes import start_run
    from tschorus.training.loop import is_main_process

    run = start_run(model, preset, output or Path("pretraining", f"{model}-{preset}"), random_state, device)
    weights = run.ensure_weights(stage)
    if is_main_process():
        print_result(weights)
