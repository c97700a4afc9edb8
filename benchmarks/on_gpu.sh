#!/usr/bin/env bash
# `python -m benchmarks.on_gpu`, from any folder. PYTHON names the interpreter, and BUDGET the seconds.
# The results go to benchmarks.json, in the folder that the first argument names.
export PYTHONPATH=$(cd "$(dirname "$0")/.." && pwd)${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python3}" -m benchmarks.on_gpu ${BUDGET:+--budget "$BUDGET"} "$@"
