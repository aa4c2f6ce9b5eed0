import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import pytest
from distributed import Client
from polars.testing import assert_frame_equal

import tschorus
from tschorus.deployment import batch
from tschorus.deployment.cluster import check_versions

PREDICT, EMBED = "predict model.tsc study", "embed study --window 1s"


@pytest.fixture(autouse=True)
def model(study_directory, tmp_path):
    tschorus.Classifier().fit(tschorus.read(study_directory / "s0", window=50)).save(tmp_path / "model.tsc")


def get_part_mtimes():
    return {part: part.stat().st_mtime_ns for part in Path("parts").rglob("*.parquet")}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.mark.parametrize("command", [PREDICT, f"{PREDICT} --segments --step 10", EMBED])
def test_concatenated_parts_equal_single_table(run_command, study_directory, command):
    pl.read_csv(study_directory / "s1/take0.csv").select("label", "y", "timestamp", "x").write_csv(
        study_directory / "s1/take0.csv"
    )
    assert run_command(f"{command} -o whole.parquet")[0] == run_command(f"{command} -o parts")[0] == 0
    assert "Cut " in pl.read_parquet_metadata("parts/s2/take1.csv.parquet")["tschorus.notes"]
    assert_frame_equal(pl.read_parquet("parts"), pl.read_parquet("whole.parquet"), abs_tol=1e-4)


@pytest.mark.parametrize("command", [PREDICT, EMBED])
def test_failed_files_are_reported_after_other_parts_are_written(run_command, study_directory, make_recording, command):
    (study_directory / "a.csv").write_bytes(b"\xff\x00\xfe")
    (study_directory / "s1/broken-link.csv").symlink_to("nowhere")
    make_recording().drop("y").write_csv(study_directory / "s1/take0.csv")
    error = run_command(f"{command} -o parts/")[0]
    assert [line.split(":")[0] for line in error.splitlines()] == [
        "Error",
        "a.csv",
        "s1/broken-link.csv",
        "s1/take0.csv",
    ]
    assert len(get_part_mtimes()) == 5


def test_rerun_writes_only_missing_or_outdated_parts(run_command, study_directory, make_recording, monkeypatch):
    def interrupt_fourth_file(*arguments, original=batch.build_timeline_with_notes, **options):
        if len(get_part_mtimes()) == 3:
            Path("parts/s1/.0123abcd.take1.csv.parquet").write_text("half a part")
            raise KeyboardInterrupt
        return original(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(batch, "build_timeline_with_notes", interrupt_fourth_file)
        assert run_command(f"{PREDICT} -o parts")[0] != 0
    before = get_part_mtimes()
    make_recording(seed=9).head(200).write_csv(study_directory / "s0/take1.csv")
    assert run_command(f"{PREDICT} -o parts")[0] == 0
    assert sorted(str(part) for part, mtime in get_part_mtimes().items() if before.get(part) == mtime) == [
        "parts/s0/take0.csv.parquet",
        "parts/s1/take0.csv.parquet",
    ]
    assert len(pl.read_parquet("parts")) == 5 * 8 + 4


TIME_COLUMNS = {
    "fractional": pl.col("timestamp") / 1000 + 0.001,
    "dated": pl.from_epoch("timestamp", "ms").dt.to_string("%FT%T%.3f"),
    "utc": pl.from_epoch("timestamp", "ms").dt.to_string("%FT%T%.3fZ"),
    "zoned": pl.from_epoch("timestamp", "ms").dt.to_string("%FT%T%.3f+02:00"),
}


@pytest.mark.parametrize("command", ["predict model.tsc mixed", "embed mixed --window 50", "detect normal.csv mixed"])
def test_parts_share_one_schema_across_reruns(run_command, make_recording, command):
    Path("mixed").mkdir()
    make_recording(seed=20).write_csv("normal.csv")
    Path("mixed/integer [1].csv").write_text(make_recording(seed=21).write_csv())
    make_recording(seed=22).with_columns(timestamp=TIME_COLUMNS["fractional"]).write_csv("mixed/m-fractional.csv")
    assert run_command(f"{command} -o parts/")[0] == 0
    assert pl.scan_parquet("parts").collect().schema["start"] == pl.Float64

    Path("mixed/m-fractional.csv").unlink()  # its part stays
    for seed, name in enumerate(("dated", "utc", "zoned")):
        make_recording(seed=seed).with_columns(timestamp=TIME_COLUMNS[name]).write_csv(f"mixed/{name}.csv")
    make_recording(seed=24).drop("timestamp").write_csv("mixed/no-clock.csv")
    assert run_command(f"{command} -o parts/")[0] == 0
    table = pl.scan_parquet("parts").collect()
    assert table.schema["start"] == pl.String
    if not command.startswith("detect"):
        starts = dict(table.group_by("id").agg(pl.first("start")).rows())
        assert starts["utc.csv"] == "2023-11-14T22:13:20.000000+00:00"
        assert starts["dated.csv"] == "2023-11-14T22:13:20.000000"
        assert float(starts["m-fractional.csv"]) == pytest.approx(1_700_000_000.001, abs=1e-5)
    before = get_part_mtimes()
    assert "Resuming: 5 of 5" in run_command(f"{command} -o parts/")[2]
    assert get_part_mtimes() == before


def test_parts_with_and_without_labels_share_one_schema(run_command, make_recording):
    Path("mixed").mkdir()
    make_recording(seed=0).drop("label").write_csv("mixed/a.csv")
    make_recording(seed=1).write_csv("mixed/b.csv")
    make_recording(seed=2).with_columns(label=7).write_csv("mixed/c.csv")
    assert run_command("embed mixed --window 4s -o parts/")[0] == 0
    assert pl.scan_parquet("parts").collect()["label"].to_list() == [None, None, "slow", "fast", "7", "7"]


def test_resume_with_special_characters_in_file_names(run_command, study_directory, make_recording):
    for name in ("take [1]*.csv", "é 100%.CSV"):
        (study_directory / name).write_text(make_recording().write_csv())
    assert run_command(f"{PREDICT} -o parts")[0] == 0
    assert "Resuming: 8 of 8" in run_command(f"{PREDICT} -o parts")[2]


def test_directory_of_another_run_is_rejected(run_command, study_directory):
    assert run_command(f"{PREDICT} -o parts")[0] == 0
    before = get_part_mtimes()
    run_command("fit study --window 50 -o other.tsc")
    for line in (f"{PREDICT} --step 5", "predict other.tsc study", "predict model.tsc study/s0", EMBED):
        assert "Choose another --output" in run_command(f"{line} -o parts")[0]
    assert get_part_mtimes() == before


def test_concurrent_run_is_locked_out(run_command, monkeypatch):
    statuses = []

    def start_concurrent_run(*arguments, original=batch.build_timeline_with_notes, **options):
        if not statuses:
            statuses.append(None)
            statuses.append(run_command(f"{PREDICT} --step 5 -o parts")[0])
        return original(*arguments, **options)

    monkeypatch.setattr(batch, "build_timeline_with_notes", start_concurrent_run)
    assert run_command(f"{PREDICT} -o parts")[0] == 0
    assert "Another run is writing" in statuses[1]
    assert len(pl.read_parquet("parts")) == 6 * 8


def test_corrupt_parquet_input_does_not_affect_other_files(run_command, study_directory, make_recording):
    make_recording().write_parquet(study_directory / "whole.parquet")
    content = (study_directory / "whole.parquet").read_bytes()
    for start in range(4, len(content) - 40, len(content) // 12):
        (study_directory / f"damaged{start}.parquet").write_bytes(
            content[:start] + b"\xff" * 30 + content[start + 30 :]
        )
    assert "file(s) failed" in run_command(f"{PREDICT} -o parts")[0]
    assert {Path("parts/whole.parquet.parquet"), Path("parts/s2/take1.csv.parquet")} <= get_part_mtimes().keys()


def test_corrupt_part_is_rewritten(run_command):
    run_command(f"{PREDICT} -o parts")
    Path("parts/s1/take0.csv.parquet").write_bytes(b"PAR1")
    assert "Resuming: 5 of 6" in run_command(f"{PREDICT} -o parts")[2]
    assert len(pl.read_parquet("parts")) == 6 * 8


def test_cluster_version_mismatch_raises():
    def make_versions(**worker):
        packages = {"python": "3.11.7.final.0", "tschorus": "1.0", "dask": "2025.1", "distributed": "2025.1"}
        return {
            "client": {"packages": packages},
            "scheduler": {"packages": {**packages, "tschorus": None}},
            "workers": {"tcp://w": {"packages": packages | worker}},
        }

    check_versions(make_versions(python="3.11.9.final.0"))
    with pytest.raises(tschorus.InputError, match=r"tschorus is 1\.0 here, but none on the worker tcp://w"):
        check_versions(make_versions(tschorus=None))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{PREDICT} -o study/parts", "would be read as recordings"),
        (f"{PREDICT}/s0/take0.csv -o parts/", "needs a directory of recordings"),
        (f"{PREDICT} -o model.tsc/", "it is a file"),
        (f"{PREDICT} -o parts --json", "--json"),
        (f"{PREDICT} -o one.csv --scheduler tcp://127.0.0.1:1", "--output parts/"),
        (f"{PREDICT} -o parts --scheduler nonsense://here", "Cannot reach a Dask scheduler"),
        (f"{PREDICT} --change-cost 1", "needs --segments"),
        (f"{EMBED} --model ts2vec -o parts", "all the data at once"),
        (f"{EMBED} --label kind -o parts", "no label column 'kind'"),
        (f"{EMBED} --labels labels.csv -o parts", "needs an id or file column"),
    ],
)
def test_invalid_options_are_reported(run_command, line, message):
    Path("labels.csv").write_text("start,end,label\n0,4,slow\n")
    assert message in run_command(line)[0]


def test_dask_output_matches_local_output_after_worker_is_killed(
    run_command, study_directory, make_recording, tmp_path
):
    for index in range(30):
        make_recording(seed=index).write_csv(study_directory / f"more{index}.csv")
    (study_directory / "z.csv").write_text("")
    dask, process_options = [sys.executable, "-m", "dask"], {"stderr": subprocess.DEVNULL, "cwd": tmp_path.parent}
    loopback_options = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]

    with ExitStack() as stack:

        def start_process(*command, **options):
            process = stack.enter_context(
                subprocess.Popen(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, **options)
            )
            stack.callback(process.kill)
            return process

        start_process(
            *dask,
            "scheduler",
            *loopback_options,
            "--port=0",
            f"--scheduler-file={tmp_path / 'scheduler.json'}",
            **process_options,
        )
        file = tmp_path / "scheduler.json"
        address = json.loads(wait_until(lambda: file.exists() and file.read_text()))["address"]
        workers = [
            start_process(*dask, "worker", address, *loopback_options, "--nthreads=1", "--no-nanny", **process_options)
            for _ in range(2)
        ]
        with Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        line = f"{PREDICT} --step 5 -o parts --scheduler {address}"
        command = start_process(sys.executable, "-m", "tschorus", *line.split(), stderr=subprocess.PIPE, text=True)
        wait_until(lambda: len(list(Path("parts").glob("more*.parquet"))) >= 3 or command.poll() is not None)
        workers[0].kill()
        assert len(list(Path("parts").rglob("[!.]*.parquet"))) < 36
        assert "1 file(s) failed.\nz.csv" in command.communicate(timeout=120)[1]
        assert "1 file(s) failed" in run_command(f"{EMBED} -o features --scheduler {address}")[0]

    for line, directory in ((f"{PREDICT} --step 5", "parts"), (EMBED, "features")):
        run_command(f"{line} -o {directory}-alone")
        assert_frame_equal(pl.read_parquet(directory), pl.read_parquet(f"{directory}-alone"), abs_tol=1e-6)
