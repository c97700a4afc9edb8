#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout, with no network and no install.
#
#     benchmarks/on_gpu.sh OUTDIR [STAGE...]
#
# The stages share BUDGET seconds by the weights below, and what one leaves goes to the rest. Each
# runs whether or not the one before it passed. Without a GPU this is a rehearsal at tiny sizes.
set -uo pipefail

declare -A weight=([check]=22 [tests]=28 [compile]=14 [compare]=6 [benchmarks]=30)
stages=(check tests compile compare benchmarks)
budget=${BUDGET:-515}
python=${PYTHON:-python3}
grace=8 # seconds between the interrupt, on which pytest still reports, and the kill

usage() {
    echo "$1" >&2
    echo "usage: $0 OUTDIR [STAGE...], with stages from: check tests compile compare benchmarks" >&2
    exit 2
}
[[ $# -ge 1 && -n $1 && $1 != -* ]] || usage "the first argument is the folder for the results"
[[ $budget =~ ^[1-9][0-9]*$ ]] || usage "BUDGET must be a number of seconds, got '$budget'"
[[ $# -eq 1 ]] || stages=("${@:2}")
weight_left=0
for stage in "${stages[@]}"; do
    [[ -n $stage && -n ${weight[$stage]:-} ]] || usage "there is no stage '$stage'"
    ((weight_left += weight[$stage]))
done
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
[[ $python == /* || $python != */* ]] || python=$PWD/$python
cd "$(dirname "$0")/.." || exit 2

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 COLUMNS=120
export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1
export TORCHINDUCTOR_COMPILE_THREADS=1 # or each worker starts a pool as large as the machine
pytest=("$python" -m pytest -v --tb=short -p no:cacheprovider)

gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') || exit 2
if ((gpus > 0)); then
    # Compiling takes most of the time and one core a kernel. nproc would heed OMP_NUM_THREADS.
    cores=$(env -u OMP_NUM_THREADS nproc)
    workers=$((cores < 16 ? cores : 16))
    check=() compile=() compare=()
    tests=(tests -m "not dry and not download" --ignore tests/test_benchmarks.py)
else
    workers=0
    check=(--only "add_layer_norm bf16 w512")
    tests=(tests/test_cli.py -k test_check_passes)
    compile=(-k "layer_norm_forward-fastattn")
    compare=(--layers 1 --width 16 --heads 1 --feed-forward 32)
fi

select_command() {
    case $1 in
    check) command=("$python" -m fastattn check "${check[@]}") ;;
    # A crashed worker is replaced, and a hung test ends where pytest-timeout is installed.
    tests) command=(env PYTEST_TIMEOUT=120 "${pytest[@]}" "${tests[@]}" -n "$workers" --dist worksteal) ;;
    # Timing takes the card alone, so its kernels are first compiled side by side into the caches.
    # One layer of `compare` has all the kernels of its six.
    compile)
        command=(bash -c '"$0" -m fastattn compare --layers 1 $1 >/dev/null & "${@:2}" && wait $!'
            "$python" "${compare[*]}"
            "${pytest[@]}" benchmarks --compile-only "${compile[@]}" -n "$workers" --maxschedchunk 1)
        ;;
    compare) command=("$python" -m fastattn compare "${compare[@]}") ;;
    benchmarks)
        rm -f "$out/benchmarks.json"
        command=("${pytest[@]}" benchmarks --results="$out/benchmarks.json"
            --benchmark-columns=median,min,max,rounds)
        ;;
    esac
}

# `timeout` puts a stage in a process group of its own, which Ctrl-C doesn't reach.
leader=
trap '[[ -z $leader ]] || kill -TERM -- "-$leader" 2>/dev/null; exit 130' INT TERM

report=()
status=0
for stage in "${stages[@]}"; do
    limit=$(((budget - SECONDS) * weight[$stage] / weight_left))
    ((limit > 0)) || limit=1
    ((weight_left -= weight[$stage]))
    select_command "$stage"
    log=$out/$stage.log started=$SECONDS
    echo "$stage: at most $limit s"
    timeout --signal=INT --kill-after="$grace" "$limit" "${command[@]}" >"$log" 2>&1 &
    leader=$!
    wait "$leader"
    case $? in
    0) outcome=passed ;;
    124 | 137) outcome="CUT OFF" status=1 ;;
    *) outcome=FAILED status=1 ;;
    esac
    kill -KILL -- "-$leader" 2>/dev/null # a worker that outlived its stage would skew the timings
    # Counted from the lines of single cases, which are there even when the stage was killed.
    passed=$(grep -cE '^ok  |(\] |::.* )PASSED' "$log")
    failed=$(grep -cE '^FAIL  |(\] |::.* )(FAILED|ERROR)' "$log")
    counts=
    ((passed + failed == 0)) || counts=", $passed passed, $failed failed"
    report+=("$stage: $outcome in $((SECONDS - started)) s$counts")
    if [[ $outcome != passed ]]; then
        details=$(grep -E '^FAIL  |\] (FAILED|ERROR)|^FAILED ' "$log" || tail -n 3 "$log")
        report+=("$(head -n 5 <<<"$details" | cut -c 1-150 | sed 's/^/    /')")
    elif [[ $stage == compare ]]; then
        report+=("$(grep -E '^ (launches|step time|peak memory)' "$log" | tr -s ' ' | sed 's/^/   /')")
    fi
done

{
    echo
    ((gpus > 0)) || echo "No GPU: this was a rehearsal."
    if [[ " ${stages[*]} " == *" benchmarks "* && -f $out/benchmarks.json ]]; then
        "$python" benchmarks/summary.py "$out/benchmarks.json" | cut -c 1-150
    fi
    printf '%s\n' "${report[@]}"
} 2>&1 | tee "$out/summary.txt"
exit "$status"
