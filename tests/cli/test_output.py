import io
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import tschorus
from tschorus._utils.atomic_write import write_stdout


@pytest.mark.parametrize(
    "output",
    ["takes/a.txt", "takes/../takes/./b.txt", "hard-link.tsc", "soft-link.tsc", "linked/a.txt", "~/takes/a.txt"],
)
def test_output_never_overwrites_input(run_command, make_recording, monkeypatch, tmp_path, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("takes").mkdir()
    for seed, name in enumerate("ab"):
        make_recording(seed=seed).write_csv(f"takes/{name}.txt")
    Path("hard-link.tsc").hardlink_to("takes/a.txt")
    Path("soft-link.tsc").symlink_to("takes/b.txt")
    Path("linked").symlink_to("takes")
    for command in ("fit takes -o", "embed takes -o", "evaluate takes --report", "evaluate . --test takes --report"):
        assert "is also an input" in run_command(f"{command} {output} --window 50")[0]
    assert Path("takes/a.txt").read_text() == make_recording(seed=0).write_csv()


def test_file_selected_by_include_is_not_overwritten(run_command, study_directory, make_recording):
    make_recording(seed=9).write_csv(study_directory / "take.log")
    assert "is also an input" in run_command("fit study --window 50 --include *.log -o study/take.log")[0]


@pytest.mark.parametrize("output", ["features.csv", "features.npy"])
def test_previous_output_in_input_directory_is_overwritten(run_command, study_directory, output):
    for _ in range(2):
        assert run_command(f"embed study/s0 --window 200 -o study/s0/{output}")[0] == 0


def test_overwritten_file_keeps_permissions(run_command, study_directory):
    Path("features.csv").write_text("old")
    Path("features.csv").chmod(0o640)
    assert run_command("embed study/s0/take0.csv --window 200 -o features.csv")[0] == 0
    assert stat.S_IMODE(Path("features.csv").stat().st_mode) == 0o640
    assert Path("features.csv").read_text().startswith("id,")


@pytest.mark.parametrize(
    "command",
    [
        "embed study -o out.csv",
        "embed study -o out.parquet",
        "embed study -o out.npy",
        "embed study -o out.npz",
        "fit study -o out.tsc",
    ],
)
def test_failed_write_names_file_and_keeps_old_content(run_command, study_directory, tmp_path, command):
    resource = pytest.importorskip("resource")
    output = Path(command.split()[-1])
    output.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        error = run_command(f"{command} --window 100")[0]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.startswith(f"Error: {output}: cannot write it")
    assert output.read_text() == "old"
    assert not list(tmp_path.glob(".*out*"))


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_broken_pipe_is_an_error(unbuffered):
    program = "from tschorus._utils.atomic_write import write_stdout; write_stdout('x' * 10**6)"
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert process.stderr.read().endswith(b"Cannot write the whole result to standard output: Broken pipe.\n")
    assert process.returncode == 1


def test_stdout_is_utf8_in_any_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    write_stdout("走る é")
    assert sys.stdout.buffer.getvalue().decode() == "走る é"


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")])
def test_out_of_memory_prints_single_error(run_command, study_directory, monkeypatch, error):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr(tschorus.Classifier, "fit", raise_error)
    assert run_command("fit study --window 50 -o model.tsc")[0].startswith("Error: There is not enough memory")
