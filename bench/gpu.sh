#!/usr/bin/env bash
# Builds lipkern for this machine's GPU, runs the GPU tests and benchmarks, and writes the results to
# OUTPUT_DIRECTORY/gpu.md. Needs no network: only nvcc, compute-sanitizer, and Python 3.12 or later
# with the packages that pyproject.toml lists for building, running and testing. It builds in place,
# so their minimum versions are not enforced: torch 2.11, Triton 3.6 and nvcc 13.0 are sufficient.
#
#     bash bench/gpu.sh [OUTPUT_DIRECTORY [SECTION ...]]
#
# The sections are build, tests, sanitizers, compile and benchmarks; by default all. "compile" fills
# torch.compile's cache, with one process for each model, which shortens "benchmarks". That passes
# BENCH_ARGUMENTS to bench/run.py, and updates OUTPUT_DIRECTORY/gpu.json after each row.
set -uo pipefail
cd "$(dirname "$0")/.."
output_directory=$(realpath -m "${1:-build/gpu}")
mkdir -p "$output_directory"
sections=${*:2}
has_section() { [[ -z $sections || " $sections " == *" $1 "* ]]; }
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export CUDA_HOME=${CUDA_HOME:-$(dirname "$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ _HERE_=//p')")}
if has_section build; then
    TORCH_CUDA_ARCH_LIST=$(python -c 'import torch; print(*torch.cuda.get_device_capability(), sep=".")') &&
        export TORCH_CUDA_ARCH_LIST && python setup.py -q build_ext --inplace || exit 1
fi

# Runs a command with a timeout, and saves its output under a heading.
run_section() {
    local name=$1 timeout_seconds=$2
    shift 2
    { echo "## $name"; echo '```'; timeout "$timeout_seconds" "$@" 2>&1 | tail -n 60; } \
        >"$output_directory/$name.part"
    local status=$?
    printf '```\n\nExit status %s, %s s from the start.\n\n' $status $SECONDS \
        >>"$output_directory/$name.part"
    return $status
}
export OMP_NUM_THREADS=2
pytest=(python -m pytest -q -p no:cacheprovider --tb=short)

sanitizer_filter="thousands or hundreds or every_length or just_within or all_paths or long_lines or small_layers"

# The checks run concurrently. The benchmarks then run with exclusive use of the GPU.
run_section versions 100 python -m lipkern &
check_pids=($!)
if has_section tests; then
    run_section tests 200 "${pytest[@]}" -m gpu tests -k "not l2" &
    check_pids+=($!)
    run_section tests-l2 200 "${pytest[@]}" -m gpu tests -k l2 &
    check_pids+=($!)
fi
if has_section sanitizers; then
    for tool in memcheck racecheck; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_section $tool 200 "$CUDA_HOME/bin/compute-sanitizer" \
            --tool $tool --error-exitcode 1 "${pytest[@]}" -m gpu tests/backends \
            tests/constraint/test_functional.py tests/projections -k "$sanitizer_filter" &
        check_pids+=($!)
    done
fi
if has_section compile; then
    scratch_directory=$(mktemp -d)
    trap 'rm -r "$scratch_directory"' EXIT
    for model in mlp30 resnet20 vgg19 resnet50 gpt2; do
        for suite in projection noise; do
            # Its timings are discarded, and a timeout only leaves more for the benchmarks to compile.
            TORCHINDUCTOR_COMPILE_THREADS=3 timeout 200 python bench/run.py $suite --device cuda \
                --models $model --output "$scratch_directory/$model-$suite.json" \
                >/dev/null 2>&1 || true &
            check_pids+=($!)
        done
    done
fi
failed=0
for pid in "${check_pids[@]}"; do wait "$pid" || failed=1; done

if has_section benchmarks; then
    read -ra arguments <<<"${BENCH_ARGUMENTS:-}"
    run_section benchmarks "${BENCH_TIMEOUT:-300}" python bench/run.py "${arguments[@]}" \
        --device cuda --output "$output_directory/gpu.json" || failed=1
    python bench/report.py --print --data "$output_directory" >"$output_directory/tables.part"
fi
cat "$output_directory"/*.part | tee "$output_directory/gpu.md"
rm "$output_directory"/*.part
exit $failed
