#!/bin/bash
# Prepares the formatter, linter and type checker of the suites' Python.
set -euo pipefail
# shellcheck source=../container/common.sh
source "$(dirname "$0")/../container/common.sh"
source "$(dirname "$0")/packages.sh"

build_once "$LAB/linters" micromamba create --quiet --yes --root-prefix "$LAB/mamba" --prefix "$LAB/linters" \
  --override-channels --channel conda-forge python=3.12 ruff=0.16.9 mypy=1.20.0 >&2
