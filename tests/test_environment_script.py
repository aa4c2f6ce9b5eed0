"""scripts/environment.sh, with fake interpreters whose venvs are instant and whose pip only writes a log."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "environment.sh"
FAKE_PYTHON = """#!/bin/sh
[ "$1" = --version ] && echo "Python {version}.1" && exit
[ "$1" = -c ] && echo "$0" && exit
mkdir -p "$3/bin"
echo "PATH=$PWD/$3/bin:\\$PATH" > "$3/bin/activate"
cp "$0" "$3/bin/python"
printf '#!/bin/sh\\necho install >> log; [ ! -e offline ]\\n' > "$3/bin/pip"
chmod +x "$3"/bin/*
echo venv-{version} >> log
"""
FAKE_UV = """#!/bin/sh
[ "$2" = install ] && touch downloaded && echo download >> log && exit
[ -e downloaded ] && echo "$PWD/managed-python"
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash")


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def bin_directory(tmp_path):
    """The only directory on PATH. Its default Python is 3.15, and it has python3.14."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in ("cat", "chmod", "cp", "grep", "mkdir", "mktemp", "rm", "touch"):
        (directory / name).symlink_to(shutil.which(name))
    write_program(directory / "python3", FAKE_PYTHON.format(version="3.15"))
    write_program(directory / "python3.14", FAKE_PYTHON.format(version="3.14"))
    return directory


@pytest.fixture
def use_venv(tmp_path, bin_directory):
    (tmp_path / ".python-version").write_text("3.14\n")
    (tmp_path / "pyproject.toml").touch()
    os.utime(tmp_path / "pyproject.toml", (0, 0))

    def run_script(kind="light"):
        (tmp_path / "log").write_text("")
        command = f'PATH={bin_directory}; . "{SCRIPT}"; use_venv {kind}; echo ready >> log'
        subprocess.run(["bash", "-ec", command], cwd=tmp_path, check=False)
        return (tmp_path / "log").read_text().split()

    return run_script


def test_only_missing_parts_are_installed(use_venv):
    steps = [use_venv(kind) for kind in ("light", "light", "full", "full", "light")]
    assert steps == [["venv-3.14", "install", "ready"], ["ready"], ["install", "ready"], ["ready"], ["ready"]]


@pytest.mark.parametrize("missing_file", ["activate", "python"])
def test_incomplete_venv_is_rebuilt(use_venv, tmp_path, missing_file):
    use_venv()
    (tmp_path / ".venv" / "bin" / missing_file).unlink()
    assert use_venv() == ["venv-3.14", "install", "ready"]


def test_venv_of_another_python_is_rebuilt(use_venv, tmp_path):
    use_venv()
    write_program(tmp_path / ".venv" / "bin" / "python", FAKE_PYTHON.format(version="3.11"))
    assert use_venv() == ["venv-3.14", "install", "ready"]


def test_interrupted_install_is_restarted(use_venv, tmp_path):
    (tmp_path / "offline").touch()
    assert use_venv() == ["venv-3.14", "install"]
    (tmp_path / "offline").unlink()
    assert use_venv() == ["venv-3.14", "install", "ready"]


def test_uv_downloads_a_missing_interpreter(use_venv, tmp_path, bin_directory):
    (bin_directory / "python3.14").rename(tmp_path / "managed-python")
    write_program(bin_directory / "uv", FAKE_UV)
    assert use_venv() == ["download", "venv-3.14", "install", "ready"]


def test_unavailable_interpreter_gives_one_line_of_advice(use_venv, tmp_path, bin_directory, capfd):
    (bin_directory / "python3.14").unlink()
    (tmp_path / "offline").touch()
    assert "ready" not in use_venv()
    (message,) = capfd.readouterr().err.splitlines()
    assert "uv python install 3.14" in message
