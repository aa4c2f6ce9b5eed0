import signal
import socket
import subprocess
import sys

import httpx2
import pytest
from starlette.testclient import TestClient

from tschorus.errors import InputError
from tschorus.labelling.app.server import PageServer, build_app


@pytest.fixture
def client(open_workspace):
    return TestClient(build_app(open_workspace(), "secret", "once"), base_url="http://127.0.0.1:8000")


def test_every_path_requires_token(client, tmp_path):
    for path in ("/", "/main.js", "/wrong/", "/secre/", "/secret2/", "/%C3%A9/", "/api/add_class", "/x/api/add_class"):
        assert client.get(path).status_code == 403
        assert client.post(path, json={"name": "a"}).status_code == 403
    assert not (tmp_path / "labels.csv").exists()
    assert "default-src 'self'" in client.get("/secret/").headers["content-security-policy"]
    assert "plotly.js v" in client.get("/secret/plotly.min.js").text[:100]


def test_other_host_header_is_refused(client):
    assert client.post("/secret/api/get_state", headers={"Host": "localhost:9000"}).status_code == 200
    for host in ("other.invalid", "127.0.0.1.other.invalid:8000"):
        assert client.post("/secret/api/get_state", headers={"Host": host}).status_code == 400


def test_launch_token_redirects_once(client):
    assert client.get("/once").url.path == "/secret/"
    assert client.get("/once").status_code == 403


@pytest.mark.parametrize(
    ("operation", "body", "message"),
    [
        ("add_class", "{", "Invalid JSON"),
        ("add_class", "{}", "name"),
        ("set_label", '{"recording": -1, "start": 0, "end": 1, "name": null}', "no recording -1"),
        ("set_label", '{"recording": 0, "start": 5, "end": 1, "name": null}', "no samples"),
        ("set_label", '{"recording": 0, "start": NaN, "end": 1, "name": null}', "finite"),
        ("get_view", '{"recording": 0, "start": 0, "end": 1, "width": 1000000}', "width"),
        ("save_model", "{}", "Label two classes"),
    ],
)
def test_invalid_request_gets_error(operation, body, message, client):
    response = client.post(f"/secret/api/{operation}", content=body)
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_port_in_use_is_refused(open_workspace):
    with socket.create_server(("127.0.0.1", 0)) as occupied, pytest.raises(InputError, match="in use"):
        PageServer(open_workspace(), occupied.getsockname()[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("recordings -o recordings/first.csv", "is also an input"),
        ("recordings -o labels.xlsx", "must be a .csv file"),
        ("recordings -o labels.csv --model-output recordings/first.csv", "is also an input"),
        ("empty.csv -o labels.csv", "empty.csv"),
    ],
)
def test_command_refuses_bad_paths(arguments, message, recordings_directory, run_command, tmp_path):
    (tmp_path / "empty.csv").touch()
    assert message in run_command(f"label {arguments} --no-browser")[0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_command_loses_no_acknowledged_edit(recordings_directory, open_workspace, tmp_path):
    command = [sys.executable, "-m", "tschorus", "label", recordings_directory, "-o", "labels.csv", "--no-browser"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.post("api/add_class", json={"name": "slow"}).raise_for_status()
                edit = {"recording": 1, "start": 2, "end": 8, "name": "slow"}
                client.post("api/set_label", json=edit).raise_for_status()
        finally:
            process.send_signal(signal.SIGKILL)
    assert open_workspace().get_view(1, 0, 40, 500)["user"] == [[2, 8, 0]]
