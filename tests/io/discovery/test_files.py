"""Source expansion, include and exclude patterns, and sidecar files."""

import shutil

import pytest

from tschorus import InputError, read
from tschorus.io.discovery.files import list_input_files


@pytest.fixture
def days_directory(tmp_path, write_file, make_sensor_columns):
    for name in ("mon/a", "mon/b", "tue/a", "tue/a_raw"):
        write_file(f"days/{name}.csv", make_sensor_columns(10))
    return tmp_path / "days"


@pytest.mark.parametrize(
    ("sources", "options", "ids"),
    [
        (["mon", "tue/a.csv"], {}, "mon/a mon/b tue/a"),
        (["*/a.csv"], {}, "mon/a tue/a"),
        (["**/*.csv", "mon"], {}, "mon/a mon/b tue/a tue/a_raw"),
        (["."], {"exclude": "*RAW*"}, "mon/a mon/b tue/a"),
        (["."], {"exclude": ["mon", "a_raw"]}, "tue/a"),
        (["."], {"include": "a.csv", "exclude": "tue/*"}, "mon/a"),
    ],
)
def test_sources_and_patterns_select_files(days_directory, sources, options, ids):
    assert read([days_directory / source for source in sources], **options).ids.tolist() == [
        f"{name}.csv" for name in ids.split()
    ]


def test_unmatched_pattern_is_reported(days_directory):
    assert "The `exclude` pattern 'wed' matches no file." in read(days_directory, exclude="wed").notes
    with pytest.raises(InputError, match="Nothing matches"):
        read(days_directory / "*.wav")


def test_sidecar_files_are_skipped_and_listed(days_directory, write_file):
    sidecar_files = {
        "README.md": "# Study",
        "notes.txt": "Took 3 takes.",
        "mon/metadata.csv": "key,value\nrate,10\ngain,2\n",
        "mon/annotations.csv": "",
        "subjects.csv": "id,age\n1,30\n2,40\n3,50\n",
        "tue/device.csv": "model,firmware\nAcme,v2\n",
        "tue/raw.pkl": "binary",
        "truth.csv": "file,start,end,label\na,0,1,up\nb,0,2,down\n",
    }
    for name, text in sidecar_files.items():
        write_file(f"days/{name}", text)
    data = read(days_directory)
    assert len(data) == 4
    assert all(name in " ".join(data.notes) for name in sidecar_files)


def test_recording_with_sidecar_name_is_read(days_directory, write_file, make_sensor_columns):
    write_file("days/index.csv", make_sensor_columns(10))
    write_file("days/c.txt", make_sensor_columns(10))
    assert {"index.csv", "c.txt"} < set(read(days_directory).ids)


@pytest.mark.parametrize(
    "content", [b"", b"time_s,x,y\n", b"time_s,x,y\n0,a,b\n0.1,1,2\n", b"\0\1\2\xff" * 9, b"t,q\n1,2\n2,3\n"]
)
def test_corrupt_recording_is_not_skipped(days_directory, content):
    (days_directory / "mon/c.csv").write_bytes(content)
    with pytest.raises(InputError, match=r"c\.csv"):
        read(days_directory)


def test_zip_matches_its_directory_and_is_read_once(days_directory):
    zip_path = shutil.make_archive(str(days_directory), "zip", days_directory.parent, "days")
    unpacked = read(days_directory, label="folder")
    for data in (read(zip_path, label="folder"), read(days_directory.parent, label="folder")):
        assert (data.y.tolist(), data.X.tolist()) == (unpacked.y.tolist(), unpacked.X.tolist())


def test_symlink_cycle_is_not_followed(days_directory):
    (days_directory / "mon/up").symlink_to(days_directory)
    assert len(read(days_directory)) == 4


def test_tschorus_output_is_skipped(study_directory, run_command):
    before = read(study_directory, window="1s")
    inputs = list_input_files(study_directory)
    for line in (
        "fit study --window 1s -o study/model.tsc",
        "predict study/model.tsc study -o study/s0/take2.csv",
        "predict study/model.tsc study --segments -o study/events.parquet",
        "predict study/model.tsc study -o study/events.txt",
        "embed study/s0/take0.csv --window 4s -o study/features.tsv",
        "inspect study --window 1s --report study/page.html",
    ):
        assert run_command(line)[0] == 0
    after = read(study_directory, window="1s")
    assert (after.ids.tolist(), list_input_files(study_directory)) == (before.ids.tolist(), inputs)
    assert any(note.startswith("Skipped 6 file(s) that tschorus wrote") for note in after.notes)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_text_requires_encoding(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes("Temp (°C);label\n1,5;kühl\n2,5;kühl\n".encode(encoding))
    for source in (tmp_path, tmp_path / "a.csv"):
        with pytest.raises(InputError, match=r"not UTF-8.*`encoding`"):
            read(source)
        data = read(source, encoding=encoding)
        assert (data.channels, data.y.tolist(), data.X.tolist()) == (["temp (°c)"], ["kühl"], [[[1.5, 2.5]]])
