"""The inspect command."""

import shlex


def test_inspect_prints_summary_and_reproducing_command(study_directory, write_file, run_command, monkeypatch):
    write_file("study/notes.txt", "Three people.")
    status, output, _ = run_command("inspect study --group folder --window 2s --report page.html")
    assert status == 0
    for expected_text in (
        "6 to read",
        "notes.txt",
        "50 Hz",
        "2: fast (12), slow (12)",
        "3: s0 (8)",
        "time = timestamp",
    ):
        assert expected_text in output
    command = output.splitlines()[-1].strip()
    assert {"--label", "--time", "--time-unit", "--channels"} < set(shlex.split(command))
    assert run_command(command.removeprefix("tschorus"))[1] == output
    assert (study_directory.parent / "page.html").read_text("utf-8").count("<path") == 12


def test_inspect_reports_partial_results_on_error(study_directory, write_file, run_command):
    write_file("study/s1/take2.csv", "timestamp,x,y,label\n1,2,3,a\n2,<b>,3,a\n3,2,3,a\n")
    error, output, _ = run_command("inspect study --window 2s --report page.html")
    assert "take2.csv, line 3, column 'x'" in error
    assert "Recordings (4 so far)" in output
    assert "<b>" not in (study_directory.parent / "page.html").read_text("utf-8")
