#!/usr/bin/env bash
# Measures and prints the speed tables of docs/benchmarks.md, on a GPU. Run it again to resume the sweep.
#   benchmarks/speed.sh KERNELBENCH_CHECKOUT OUTPUT_FOLDER [JOBS]
set -euo pipefail
usage="usage: $0 KERNELBENCH_CHECKOUT OUTPUT_FOLDER [JOBS]"
level2=$(realpath "${1:?$usage}")/KernelBench/level2
output=$(realpath "${2:?$usage}")
mkdir -p "$output"
cd "$(dirname "$0")/.."

# Each bundled solution, against the baselines in its record. The new records go to the output folder.
python -m agent replay --update --max-loss 1 --workspace "$output" >&2
python -m benchmarks.stored "$output"
echo
python -m benchmarks.fuser "$level2" --odd --jobs "${3:-1}" --results "$output/level2.jsonl"
