#!/usr/bin/env bash
# Builds lipkern for this machine's GPU, tests it, and times each feature beside its baselines.
#
#     bash bench/gpu.sh [OUTPUT_DIRECTORY [SECTION ...]]
#
# The sections are build, tests, sanitizers, examples, compile and benchmarks; by default all.
# "compile" fills torch.compile's cache, which shortens "benchmarks". The run ends within TIME_LIMIT
# seconds (default: 570). OUTPUT_DIRECTORY gets each section's log and gpu.json as they are written,
# so an interrupted run keeps its results.
#
# It needs no network: only nvcc, compute-sanitizer, and Python 3.12 or later with the packages that
# pyproject.toml lists for building and testing. It builds in place, so their minimum versions are
# not enforced: torch 2.11, Triton 3.6 and nvcc 13.0 are sufficient.
set -fuo pipefail
output_directory=$(realpath -m "${1:-build/gpu}")
sections=${*:2}
cd "$(dirname "$0")/.." || exit
mkdir -p "$output_directory"
log=$output_directory/checks.log
: >"$log"
time_limit=${TIME_LIMIT:-570}
check_timeout=$((time_limit * 3 / 10))
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
export CUDA_HOME=${CUDA_HOME:-$(dirname "$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ _HERE_=//p')")}
pytest=(python -m pytest -q -p no:cacheprovider --tb=short --disable-warnings)
core_count=$(nproc)

# The most important first, and every feature before a second case of any.
benchmarks=(
    bench/test_step.py::test_{step[gpt2-linf-nearest],noise[gpt2]}
    bench/test_projection.py::test_projection[gpt2-linf-nearest]
    bench/test_l2.py::test_{training[wrn16_10],clipping[gpt2],l2[gpt2-0.02-31]}
    bench/test_step.py::test_sphere[gpt2-2toinf]
    bench/test_samplers.py::test_sampler[gpt2-SGLD]
    bench/test_orthogonal.py::test_orthogonal[{dense1024,cnn}]
    bench/test_modules.py::test_{spectral_norm[resnet50],group_sort}
    bench/test_step.py::test_{step[{resnet50,mlp30}-linf-nearest],noise[{resnet50,mlp30}]}
    bench/test_step.py::test_step[{gpt2,resnet50,mlp30}-l1-nearest]
    bench/test_projection.py::test_projection[{{resnet50,mlp30}-linf,{gpt2,resnet50,mlp30}-l1}-nearest]
    bench/test_modules.py::test_spectral_norm[{SN-GAN,HiFi-GAN}]
    bench/test_l2.py::test_{training[{resnet20,vgg19}],clipping[{mlp30,mlp1024}],l2[resnet20-0.02-31]}
    bench/test_samplers.py::test_sampler[{gpt2-SGHMC,gpt2-pSGLD,mlp30-SGLD}]
    bench/test_step.py::test_{noiseless[gpt2-Adam],step[gpt2-{linf,l1}-rescale]}
)

has_section() { [[ -z $sections || " $sections " == *" $1 "* ]]; }

# Runs a command for at most `timeout_seconds`, and appends its output to the log under `name`.
run_logged() {
    local name=$1 timeout_seconds=$2
    shift 2
    timeout --signal=INT --kill-after=8 "$timeout_seconds" "$@" 2>&1 | sed -u "s/^/$name: /" >>"$log"
    local status=$?
    echo "$name: exit status $status at $SECONDS s" | tee -a "$log"
    return $status
}

if has_section build; then
    TORCH_CUDA_ARCH_LIST=$(python -c 'import torch; print(*torch.cuda.get_device_capability(), sep=".")') &&
        export TORCH_CUDA_ARCH_LIST &&
        run_logged build $((time_limit / 2)) python setup.py -q build_ext --inplace || exit
fi

# The checks run concurrently. The benchmarks then have the GPU to themselves.
check_pids=()
start_check() {
    run_logged "$1" "$check_timeout" "${@:2}" &
    check_pids+=($!)
}
start_check versions python -m lipkern
if has_section tests; then
    start_check tests "${pytest[@]}" -n $((core_count / 2 + 1)) --extended -m gpu
fi
if has_section sanitizers; then
    for tool in memcheck racecheck; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 start_check $tool "$CUDA_HOME/bin/compute-sanitizer" \
            --tool $tool --kernel-name kns=lipkern --error-exitcode 1 "${pytest[@]}" -n 0 -m gpu \
            tests/backends/test_{abs_norms,step}.py tests/projections/test_{nearest,fusion}.py \
            -k "thousands or hundreds or just_within or long_lines or small_layers"
    done
fi
if has_section examples; then
    for p in inf 2; do
        TQDM_DISABLE=1 start_check "train-$p" python examples/train.py --data digits --p $p --epochs 20
    done
fi
if has_section compile; then
    # A failure or a timeout only leaves more for the benchmarks to compile.
    TORCHINDUCTOR_COMPILE_THREADS=2 run_logged compile "$check_timeout" "${pytest[@]}" \
        -n $((core_count * 2 / 3 + 1)) --maxschedchunk=1 --device=cuda --benchmark-disable \
        -k "not test_noise and not test_projection and not spectral_norm and not training" \
        "${benchmarks[@]}" &
fi
failed=0
for pid in "${check_pids[@]}"; do wait "$pid" || failed=1; done
wait

if has_section benchmarks; then
    run_logged benchmarks $((time_limit - SECONDS - 15)) "${pytest[@]}" --durations=0 --device=cuda \
        --benchmark-max-time=0.1 --benchmark-json="$output_directory/gpu.json" "${benchmarks[@]}"
    (($? % 124 == 0)) || failed=1 # 124 is the time limit, which only omits the last cases.
    python bench/report.py --print --data "$output_directory" | tee "$output_directory/gpu.md"
fi
exit $failed
