#!/usr/bin/env bash
# Install from a built wheel, and then from a git URL, into clean venvs outside the checkout, and run a preset in each.
# The second install has no C compiler.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

check() {
    "${PYTHON:-python3}" -m venv --clear venv
    venv/bin/pip install --quiet --disable-pip-version-check --no-compile "$1"
    venv/bin/kvsim --version | grep "$2"
    venv/bin/kvsim run w1-c --policy peek --json | grep '"completed": 1000'
    # With no extra installed, a command that needs one must say which.
    if venv/bin/kvsim profile --out timings 2> errors; then exit 1; fi
    grep -F 'pip install ".[profile]"' errors
}

"${PYTHON:-python3}" -m venv builder
builder/bin/pip wheel --quiet --disable-pip-version-check --no-deps "$checkout"
check ./kvsim-*.whl compiled
CC=no-such-compiler check "git+file://$checkout" "plain Python"
