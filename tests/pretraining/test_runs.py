import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tschorus import ChorusTICClassifier, InputError, TS2VecFM
from tschorus.networks.pyramid import Pyramid, PyramidConfig
from tschorus.networks.storage import load_network
from tschorus.networks.ts2vec_encoder import TS2VecEncoder
from tschorus.pretraining import chorustic
from tschorus.pretraining.chorustic_warm_starts import DistillationObjective
from tschorus.pretraining.recipes import start_run
from tschorus.training import loop


def test_smoke_preset_produces_usable_weights(tmp_path, make_waves):
    run = start_run("ts2vec-fm", "smoke", tmp_path)
    assert TS2VecFM(weights=run.ensure_weights()).transform(make_waves()[0]).shape == (20, 64)
    assert {path.stem for path in tmp_path.glob("*.safetensors")} == {*run.preset.stages, "compressed"}
    assert run.ensure_weights("dual-contrastive").read_bytes() != run.ensure_weights("random").read_bytes()
    encoder = load_network(TS2VecEncoder, run.ensure_weights())
    for block, dilation in encoder.config.dilations.items():
        assert encoder.weights[f"{block}.first.weight"][..., ::2].any() == (dilation < encoder.config.max_train_length)


@pytest.mark.parametrize("last_step", [4, 37])
def test_interrupted_run_resumes_to_identical_weights(tmp_path, monkeypatch, last_step):
    uninterrupted = start_run("ts2vec-fm", "smoke", tmp_path / "whole", device="cpu").ensure_weights()
    steps, clip = [], torch.nn.utils.clip_grad_norm_

    def count_steps(*arguments, **options):
        steps.append(1)
        if len(steps) == last_step:
            raise KeyboardInterrupt
        return clip(*arguments, **options)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", count_steps)
    with pytest.raises(KeyboardInterrupt):
        start_run("ts2vec-fm", "smoke", tmp_path / "killed", device="cpu").ensure_weights()
    assert (
        start_run("ts2vec-fm", "smoke", tmp_path / "killed", device="cpu").ensure_weights().read_bytes()
        == uninterrupted.read_bytes()
    )
    assert len(steps) == 41  # only the interrupted step ran twice


def test_output_directory_of_another_run_is_rejected(tmp_path):
    start_run("ts2vec-fm", "smoke", tmp_path)
    with pytest.raises(InputError, match="another preset or seed"):
        start_run("ts2vec-fm", "smoke", tmp_path, seed=1)


IN_CONTEXT_MODULES = "columns", "labels", "layers", "decode", "centroids"


def test_chorustic_stages_train_with_unequal_teacher_widths(tmp_path, make_waves, monkeypatch):
    tapered = Pyramid.create_random(PyramidConfig((4, 8, 8), (12, 20, 24)), np.random.default_rng(0))
    monkeypatch.setitem(chorustic._WARM_STARTS, "distilled", lambda encoder: DistillationObjective(encoder, tapered))
    run = start_run("chorustic", "smoke", tmp_path)
    assert ChorusTICClassifier(weights=run.ensure_weights()).fit(*make_waves()).score(*make_waves(seed=1)) == 1
    stages = {stage: load_file(run.ensure_weights(stage)) for stage in run.preset.stages}
    for warm_start in ("contrastive", "self-distilled", "distilled"):
        assert stages[warm_start]["readout.0.output.weight"].any()  # initialized to zero
    key = "signal.projection"
    assert not torch.equal(stages["joint"][key], stages["distilled"]["projection"])

    def find_changed_modules(before, after):
        names = [name for name, weight in stages[after].items() if not torch.equal(weight, stages[before][name])]
        return {".".join(name.split(".")[:2]) for name in names}

    # The last two stages share cached features, so neither may change the signal level.
    assert find_changed_modules("joint", "in-context") == {f"task.{module}" for module in IN_CONTEXT_MODULES}
    assert find_changed_modules("in-context", "confidence") == {"task.confidence"}


# Runs the command with a checkpoint at each step and a worker that stalls once, so that it can be killed mid-run.
STALLING_SCRIPT = """
import os, pathlib, time
from tschorus.cli import main
from tschorus.training import loop

def seed_step(seed, name, step, micro_batch=0, original=loop.seed_step):
    if step == 5 and os.environ.get("RANK") == "1" and not pathlib.Path("stalled").exists():
        pathlib.Path("pid").write_text(str(os.getpid()))
        pathlib.Path("pid").rename("stalled")
        time.sleep(100)
    return original(seed, name, step, micro_batch)

loop.CHECKPOINT_SECONDS, loop.seed_step = 0, seed_step
main()
"""


def test_resumed_distributed_run_matches_single_process(tmp_path):
    (tmp_path / "stalling.py").write_text(STALLING_SCRIPT)
    command = ["stalling.py", "pretrain", "pyramid", "--preset", "smoke", "--device", "cpu", "-o"]
    options = {"cwd": tmp_path, "env": {**os.environ, "OMP_NUM_THREADS": "1"}}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    torchrun += ["--nproc-per-node=2", *command, "two"]
    subprocess.run([sys.executable, *command, "one"], check=True, **options)
    with subprocess.Popen(torchrun, **options) as launcher:
        while launcher.poll() is None and not (tmp_path / "stalled").exists():
            time.sleep(0.1)
        os.kill(int((tmp_path / "stalled").read_text()), signal.SIGKILL)
    assert launcher.returncode
    resumed = subprocess.run(torchrun, check=True, capture_output=True, text=True, timeout=300, **options)
    assert "resuming at step" in resumed.stderr
    assert resumed.stdout.split() == ["two/episodic.safetensors"]
    torch.testing.assert_close(*(load_file(tmp_path / run / "episodic.safetensors") for run in ("one", "two")))
