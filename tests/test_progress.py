from tschorus.progress import shown, track_progress


def test_bars_are_drawn_on_terminal_and_cleared_when_tasks_end(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with shown():
        with track_progress("Outer [red]", 2), track_progress("Inner", 2) as advance:
            advance(1)
        assert "Outer [red]" in capsys.readouterr().err
    assert capsys.readouterr().err == ""


def test_no_output_by_default(capsys):
    with track_progress("Work", 1) as advance:
        advance(1)
    assert capsys.readouterr() == ("", "")
