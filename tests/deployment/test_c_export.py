"""Models with a flash budget, and their C, which is compiled under the sanitizers and compared with Python."""

import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

import tschorus
from tschorus.deployment.export.c_source import format_string
from tschorus.models.compact.fitting import parse_model_size
from tschorus.networks.engine.c_backend.program import compile_program
from tschorus.networks.engine.tracer import Symbol

requires_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-Wdouble-promotion", "-pedantic", "-Werror"]
SANITIZERS = ["-std=c99", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
LABELS = ['a "b" \\ ??/', "*/\n#error", "größe %s"]

# Reads windows, or with an argument samples, and writes the status and the floats of each result.
MAIN = r"""
#include <stdio.h>
#include "model.h"
int main(int argc, char **argv) {
    static model_stream stream;
    static float input[MODEL_CHANNEL_COUNT * MODEL_WINDOW_LENGTH];
    model_arena arena;
    (void)argv;
    while (fread(input, argc > 1 ? sizeof(float) * MODEL_CHANNEL_COUNT : sizeof input, 1, stdin)) {
        model_result result = {0};
        int code = argc > 1 ? model_push_sample(&stream, input, &arena, &result)
                            : model_predict(input, &arena, &result);
        float status = (float)code;
        fwrite(&status, sizeof status, 1, stdout);
        fwrite(&result, (size_t)((char *)(&result.familiarity + 1) - (char *)&result), 1, stdout);
    }
    return model_run_self_test(&arena);
}
"""


def make_cases(n_cases, n_channels, length, seed):
    """Return three classes that differ in frequency, level, bursts and the coupling of channels."""
    rng = np.random.default_rng(seed)
    codes = np.arange(n_cases) % 3
    phases = np.arange(length) * (0.2 + 0.1 * codes[:, None, None]) + rng.uniform(0, 6, (n_cases, 1, 1))
    X = np.sin(phases + codes[:, None, None] * np.arange(n_channels)[:, None]) + 0.2 * codes[:, None, None]
    return (X + rng.normal(0, rng.uniform(0.001, 1.5, (n_cases, 1, 1)), X.shape)).astype(np.float32), codes


def add_faults(X):
    X = X.copy()
    X[0, :, 3:9] = np.nan
    X[1, 0, :4] = np.nan
    X[2, :, -5:] = np.nan
    X[3, 0] = 2.5
    X[4] = 0
    X[5] *= 1e20
    X[6] *= 1e-20
    X[7, -1, 1:-1] = np.nan
    X[8, 1:] = np.nan
    return X


def build_runner(model, directory):
    tschorus.export(model, directory / "model.c", self_test=True)
    (directory / "main.c").write_text(MAIN)
    subprocess.run(["gcc", *WARNINGS, *SANITIZERS, "model.c", "main.c", "-lm"], cwd=directory, check=True)

    def run(values, *arguments):
        command = [directory / "a.out", *arguments]
        output = subprocess.run(command, input=values.tobytes(), stdout=subprocess.PIPE, check=True).stdout
        return np.frombuffer(output, np.float32).reshape(len(values), -1)

    return run


def make_frame(X, codes):
    columns = dict(zip(["x", "y", "z"], np.concat(X, axis=1), strict=True))
    return pl.DataFrame(columns | {"label": np.repeat(np.array(LABELS)[np.sort(codes)], X.shape[2])})


@pytest.fixture(scope="module")
def classifier():
    X, codes = make_cases(45, 3, 50, seed=0)
    frame = make_frame(X[np.argsort(codes)], codes)
    data = tschorus.read(frame, label="label", rate=50, window=50, step=20)
    return tschorus.Classifier(max_model_size="48kB").fit(data)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("firmware")


@pytest.fixture(scope="module")
def run_classifier(classifier, directory):
    return build_runner(classifier, directory)


def assert_matches_classifier(results, model, X):
    probabilities, familiarity = model.predict_proba_and_familiarity(X)
    np.testing.assert_allclose(results[:, 1:-1], probabilities, atol=1e-3)
    np.testing.assert_allclose(results[:, -1], familiarity, atol=1e-3)


@requires_gcc
def test_windows_match_python(classifier, run_classifier):
    X = add_faults(make_cases(40, 3, 50, seed=1)[0])
    assert_matches_classifier(run_classifier(X), classifier, X)


@requires_gcc
def test_invalid_windows_return_an_error(run_classifier):
    X = make_cases(3, 3, 50, seed=1)[0]
    X[0] = np.nan
    X[1, 2, 7] = -np.inf
    assert run_classifier(X)[:, 0].tolist() == [-1, -1, 0]


@requires_gcc
def test_stream_gives_a_result_at_each_step(classifier, run_classifier):
    signal = np.concat(make_cases(4, 3, 50, seed=2)[0], axis=1)
    signal[1, 45:55] = np.nan
    results = run_classifier(signal.T, "stream")
    ends = np.flatnonzero(results[:, 0]) + 1
    assert ends.tolist() == list(range(50, 201, 20))
    assert_matches_classifier(results[ends - 1], classifier, [signal[:, end - 50 : end] for end in ends])


@requires_gcc
def test_header_keeps_names_as_text_in_cpp(classifier, run_classifier, directory):
    (directory / "names.cpp").write_text(
        '#include <cstdio>\n#include "model.c"\nint main() { const char *names[] = MODEL_CLASS_NAMES;\n'
        'for (const char *name : names) printf("%s|", name);\nprintf("%g", (double)MODEL_RATE); }\n'
    )
    subprocess.run(["g++", "-std=c++11", *WARNINGS, "names.cpp", "-o", "names"], cwd=directory, check=True)
    assert subprocess.check_output([directory / "names"]).decode().split("|") == [*classifier.classes_, "50"]
    assert format_string("é1") == r'"\303\2511"'


@requires_gcc
@pytest.mark.parametrize(("n_channels", "length"), [(1, 2048), (2, 300)])
def test_long_unequal_cases_match_python(n_channels, length, tmp_path):
    X, codes = make_cases(48, n_channels, length, seed=3)
    cases = [case[:, : length - index] for index, case in enumerate(X[:36])]
    model = tschorus.Classifier(max_model_size="100kB", class_weight={0: 3}).fit(cases, codes[:36])
    X = add_faults(X[36:])
    assert_matches_classifier(build_runner(model, tmp_path)(X), model, X)


@requires_gcc
def test_small_signal_on_a_large_offset_matches_python(tmp_path):
    X, codes = make_cases(60, 1, 20, seed=8)
    X += 101_325
    model = tschorus.Classifier(max_model_size="20kB").fit(X[:30], codes[:30])
    assert_matches_classifier(build_runner(model, tmp_path)(X[30:]), model, X[30:])


@requires_gcc
@pytest.mark.parametrize("amplitude", [1e-5, 1e-7])
def test_python_uses_no_detail_below_float32_resolution(amplitude, tmp_path):
    X, codes = make_cases(60, 2, 20, seed=8)
    X = 48.137 + amplitude * X.astype(np.float64)  # such as a latitude, whose float32 resolution is 4e-6
    X[:, 1] = np.random.default_rng(0).normal(size=X[:, 1].shape)
    model = tschorus.Classifier(max_model_size="20kB").fit(X[:30], codes[:30])
    assert_matches_classifier(build_runner(model, tmp_path)(X[30:].astype(np.float32)), model, X[30:])


@requires_gcc
def test_regressor_matches_python(tmp_path):
    X, codes = make_cases(70, 2, 31, seed=4)
    y = np.column_stack([codes, X[:, 0].std(axis=1)])
    model = tschorus.Regressor(max_model_size=24_000).fit(X[:50], y[:50])
    assert model.score(X[50:], y[50:]) > 0.5
    X = add_faults(X[50:])
    expected = np.column_stack(list(model.predict_outputs(X).values()))
    np.testing.assert_allclose(build_runner(model, tmp_path)(X)[:, 1:], expected, atol=1e-3, rtol=1e-3)


def test_compact_model_is_accurate_and_saves(classifier, tmp_path):
    X, codes = make_cases(60, 3, 50, seed=5)
    assert classifier.score(X, np.array(LABELS)[codes]) > 0.9
    classifier.save(tmp_path / "model.tsc")
    loaded = tschorus.load(tmp_path / "model.tsc")
    np.testing.assert_array_equal(loaded.predict_proba(X), classifier.predict_proba(X))
    assert tschorus.export(loaded, tmp_path / "model.c") == tschorus.export(classifier, tmp_path / "model.c")


def test_classes_that_four_bits_would_merge_stay_apart():
    rng = np.random.default_rng(0)
    levels = np.arange(480) % 40  # the class alternates between adjacent levels
    X = levels[:, None, None] + rng.normal(0, 0.05, (480, 6, 1)) + rng.normal(0, 0.2, (480, 6, 32))
    model = tschorus.Classifier(max_model_size="24kB").fit(X[:240], levels[:240] % 2)
    assert model.score(X[240:], levels[240:] % 2) > 0.95


def test_error_names_the_smallest_budget_which_is_then_met(tmp_path):
    X, codes = make_cases(30, 3, 40, seed=6)
    with pytest.raises(tschorus.InputError, match="smallest budget") as error:
        tschorus.Classifier(max_model_size="1kB").fit(X, codes)
    size = re.search(r"'(.*)'", str(error.value))[1]
    budget = parse_model_size(size)
    with pytest.raises(tschorus.InputError, match=size):
        tschorus.Classifier(max_model_size=budget - 100).fit(X, codes)
    model = tschorus.Classifier(max_model_size=size).fit(X, codes)
    footprint = tschorus.export(model, tmp_path / "model.c")
    assert footprint.flash_bytes <= budget
    if shutil.which("arm-none-eabi-gcc"):
        flags = "-Os -mcpu=cortex-m4 -mfloat-abi=hard --specs=nano.specs -nostartfiles -Wl,-e,model_push_sample"
        subprocess.run(["arm-none-eabi-gcc", *flags.split(), "model.c", "-lm"], cwd=tmp_path, check=True)
        text, data = subprocess.check_output(["arm-none-eabi-size", "a.out"], cwd=tmp_path).split()[6:8]
        assert int(text) + int(data) <= footprint.flash_bytes


@pytest.mark.parametrize(
    ("size", "expected"), [("32kB", 32_000), (" 32 kib", 32_768), ("0.5MB", 500_000), ("900", 900)]
)
def test_size_is_parsed(size, expected):
    assert parse_model_size(size) == expected


@pytest.mark.parametrize("size", ["", "kB", "-3kB", "32 kg", 0, True, 1.5])
def test_invalid_size_is_refused(size):
    with pytest.raises(tschorus.InputError, match="`max_model_size"):
        parse_model_size(size)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.c", {"prefix": "9; x"}, "`prefix"),
        ("model.c", {"length": 60}, "windows of 50 steps"),
        ("model.onnx", {"self_test": True}, "only to C"),
        ("model.h", {}, "names a header"),
        ('a"b.c', {}, "cannot include"),
    ],
)
def test_invalid_export_writes_nothing(classifier, tmp_path, name, options, message):
    with pytest.raises(tschorus.InputError, match=message):
        tschorus.export(classifier, tmp_path / name, **options)
    assert not any(tmp_path.iterdir())


def test_only_a_generated_header_is_replaced(classifier, tmp_path):
    header_path = tmp_path / "activity.h"
    header_path.write_text("void start_activity(void);\n")
    with pytest.raises(tschorus.InputError, match=r"activity\.h exists"):
        tschorus.export(classifier, tmp_path / "activity.c")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["void start_activity(void);\n"]
    header_path.unlink()
    for prefix in ("first", "second"):
        tschorus.export(classifier, tmp_path / "activity.c", prefix=prefix)
    assert "second_predict" in header_path.read_text()


def test_prefix_renames_every_public_name(classifier, tmp_path):
    tschorus.export(classifier, tmp_path / "net.c", prefix="gesture", self_test=True)
    header = (tmp_path / "net.h").read_text()
    assert all(name.lower().startswith("gesture_") for name in re.findall(r"(?m)^(?:#define|int|\}) (\w+)", header))


def test_model_without_budget_is_refused(tmp_path):
    model = tschorus.Classifier().fit(*make_cases(6, 1, 20, seed=7))
    with pytest.raises(tschorus.InputError, match="`max_model_size"):
        tschorus.export(model, tmp_path / "model.c")


def test_quantized_constants_take_less_flash():
    window = Symbol.create_input(np.float64, (1, 4000))
    weights = np.random.default_rng(0).normal(size=4000)
    variants = weights, np.round(weights * 1024) / 1024, np.round(weights)
    tables = [compile_program(window, {"output": window * values}).tables.values() for values in variants]
    assert [max(table.nbytes for table in variant) for variant in tables] == [16_000, 8000, 2000]


def test_commands_fit_export_and_print_the_footprint(run_command, study_directory, tmp_path):
    assert run_command("fit study --window 50 --max-model-size 20kB -o model.tsc")[0] == 0
    status, output, _ = run_command("export model.tsc -o net.c --prefix gesture --self-test")
    assert status == 0
    assert 10 < float(re.match(r"Flash: at most ([\d.]+) kB.*\nRAM: ", output)[1]) <= 20
    assert "gesture_run_self_test" in (tmp_path / "net.h").read_text()
