# Sourced from the repository root. `use_venv light` or `use_venv full` activates .venv, and first installs what it lacks.
# The light install is what users get, without torch. The full one adds torch and the tools for tests, lint and the manual.

python_version=$(cat .python-version)
unset PYTHONDONTWRITEBYTECODE  # without cached bytecode, every test subprocess compiles tschorus again

is_required_python() {
    [[ $("$1" --version 2> /dev/null) == "Python $python_version."* ]]
}

# Prints the path of an interpreter that uv finds or downloads. Without uv on PATH, a temporary venv provides it.
get_python_with_uv() (
    if ! command -v uv > /dev/null; then
        uv_venv=$(mktemp -d)
        trap 'rm -rf "$uv_venv"' EXIT
        python3 -m venv "$uv_venv" && "$uv_venv/bin/pip" install --quiet uv || exit
        PATH=$uv_venv/bin:$PATH
    fi
    uv python find --system "$python_version" ||
        { uv python install --no-bin "$python_version" >&2 && uv python find --system "$python_version"; }
)

find_python() {
    local candidate
    for candidate in "python$python_version" python3 python; do
        if is_required_python "$candidate"; then
            "$candidate" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    get_python_with_uv 2> /dev/null && return
    echo "tschorus needs Python $python_version: install it from python.org or with \`uv python install $python_version\`, then run this again." >&2
    return 1
}

is_venv_usable() {
    [ ! -e .venv/unfinished ] &&                              # no install was interrupted
        grep -qsF "$PWD/.venv" .venv/bin/activate &&          # it is complete, and was not moved
        is_required_python .venv/bin/python
}

use_venv() {
    local python
    if ! is_venv_usable; then
        python=$(find_python) || return
        rm -rf .venv
        "$python" -m venv .venv
    fi
    . .venv/bin/activate
    if [ ".venv/installed-$1" -nt pyproject.toml ]; then
        return
    fi
    touch .venv/unfinished
    if [ "$1" = full ]; then
        pip install --quiet --editable ".[test,lint,docs]"
    else
        pip install --quiet --editable .
    fi
    touch .venv/installed-light ".venv/installed-$1"
    rm .venv/unfinished
}
