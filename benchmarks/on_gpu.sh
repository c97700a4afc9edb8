#!/usr/bin/env bash
# Everything that needs a GPU, from a bare checkout, with no network and no install.
#
#     benchmarks/on_gpu.sh OUTDIR [STAGE...]
#
# The stages run in the order of their value until BUDGET seconds are spent, each whether or not the
# one before it passed. Run it again on the same OUTDIR, and it goes on where it stopped. Without a
# GPU this is a rehearsal at tiny sizes.
set -uo pipefail

all_stages=(check compile-headline headline compare tests compile benchmarks)
# These only fill the compilers' caches for another stage, and run for as long as it is unfinished.
declare -A compiles_for=([compile-headline]=headline [compile]=benchmarks)
budget=${BUDGET:-515}
python=${PYTHON:-python3}
grace=8 # seconds between the interrupt, on which pytest still reports, and the kill

usage() {
    echo "$1" >&2
    echo "usage: $0 OUTDIR [STAGE...], with stages from: ${all_stages[*]}" >&2
    exit 2
}
[[ $# -ge 1 && -n $1 && $1 != -* ]] || usage "the first argument is the folder for the results"
[[ $budget =~ ^[1-9][0-9]*$ ]] || usage "BUDGET must be a number of seconds, got '$budget'"
named=("${@:2}")
for stage in "${named[@]}"; do
    [[ $stage != *" "* && " ${all_stages[*]} " == *" $stage "* ]] || usage "there is no stage '$stage'"
done
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
[[ $python == /* || $python != */* ]] || python=$PWD/$python
cd "$(dirname "$0")/.." || exit 2

# The cache's place is fixed because Inductor would otherwise move it, away from our kernels.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${TRITON_HOME:-$HOME}/.triton/cache}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 COLUMNS=120
export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1

machine=$("$python" -c 'import torch
gpus = torch.cuda.device_count()
print(gpus, torch.__version__, torch.cuda.get_device_name() if gpus else "")') || exit 2
gpus=${machine%% *}
if ((gpus > 0)); then
    # Compiling takes most of the time and one core a kernel. nproc would heed OMP_NUM_THREADS.
    cores=$(env -u OMP_NUM_THREADS nproc)
    workers=$((cores < 16 ? cores : 16))
    check=() compile_headline=() compile=() compare=()
    tests=(tests -m "not dry and not download" --ignore tests/benchmarks/test_benchmarks.py
        --ignore tests/benchmarks/test_resume.py)
else
    workers=0
    check=(--only "add_layer_norm bf16 w512")
    tests=(tests/cli/test_cli.py -k test_check_passes)
    compile_headline=(-k "step_bucketed-fastattn and dropout_on")
    compile=(-k "layer_norm_forward-fastattn")
    compare=(--layers 1 --width 32 --heads 1 --feed-forward 64)
fi

# Results of other code, or from another kind of GPU, must not pass for this run's.
sources=$(find fastattn kernels benchmarks -name '*.py' -print0 | LC_ALL=C sort -z | xargs -0 cat | cksum)
identity="run of sources ${sources%% *} on $machine"
progress=$out/progress.txt results=$out/benchmarks.json
if [[ $(head -n 1 "$progress" 2>/dev/null) != "$identity" ]]; then
    for file in "$out"/{{check,compile,headline,compare,tests,benchmarks}.log,benchmarks.json,{progress,summary}.txt}; do
        [[ -f $file ]] && mkdir -p "$out/earlier" && mv --backup=numbered "$file" "$out/earlier"
    done
    echo "$identity" >"$progress"
fi

# Inductor's choices for the rivals stay apart from any that were timed on a shared GPU.
scratch=${TMPDIR:-/tmp}/fastattn-$UID
mkdir -p "$scratch" || exit 2
export TORCHINDUCTOR_CACHE_DIR=$scratch/rivals
pytest=("$python" -m pytest -v --tb=short -p no:cacheprovider)
suites=("${pytest[@]}" benchmarks --results="$results" --resume)
compiling=("${suites[@]}" --compile-only --gpu-lock="$scratch/gpu.lock" -n "$workers" --maxschedchunk 1)
timing=("${suites[@]}" --benchmark-columns=median,min,max,rounds)

select_command() {
    case $1 in
    check) command=(flock --shared "$scratch/gpu.lock" "$python" -m fastattn check "${check[@]}") ;;
    # Without a limit, each worker would start a pool of compilers as large as the machine.
    compile-headline)
        command=(env TORCHINDUCTOR_COMPILE_THREADS=3 "${compiling[@]}" -m headline "${compile_headline[@]}")
        ;;
    compile) command=(env TORCHINDUCTOR_COMPILE_THREADS=1 "${compiling[@]}" -m "not headline" "${compile[@]}") ;;
    headline) command=("${timing[@]}" -m headline) ;;
    benchmarks) command=("${timing[@]}" -m "not headline") ;;
    compare) command=("$python" -m fastattn compare "${compare[@]}") ;;
    # A crashed worker is replaced, and a hung test ends where pytest-timeout is installed.
    tests)
        command=(env PYTEST_TIMEOUT=120 TORCHINDUCTOR_COMPILE_THREADS=1 TORCHINDUCTOR_CACHE_DIR="$scratch/tests"
            "${pytest[@]}" "${tests[@]}" -n "$workers" --dist worksteal --continue-on-collection-errors
            -p benchmarks.resume_tests --progress="$progress")
        ;;
    esac
}

log_of() { echo "$out/${1%-headline}.log"; }
is_timing() { [[ $1 == headline || $1 == benchmarks ]]; }

# The outcome of a stage's latest turn, in this run or an earlier one.
outcome_of() { sed -n "s/^stage $1: //p" "$progress" | tail -n 1; }
is_finished() { [[ $(outcome_of "${compiles_for[$1]:-$1}") =~ ^(passed|FAILED) ]]; }

# `timeout` puts a stage in a process group of its own, which Ctrl-C doesn't reach.
declare -A leader=() started=() deadline=() checksum=()
trap 'for pid in "${leader[@]}"; do kill -TERM -- "-$pid" 2>/dev/null; done; exit 130' INT TERM

allot() {
    local limit=$((budget - SECONDS)) served=${compiles_for[$1]:-$1}
    # A stage that is going on from an earlier run leaves half of the time for the later ones.
    # The check can't go on, and has to start again.
    if [[ $1 != check && ${stages[-1]} != "$served" && -n $(outcome_of "$served") ]]; then
        is_finished "$served" || limit=$((limit / 2 + 1))
    fi
    # What comes before the timing of a suite leaves a third of the time for it.
    [[ $1 != check && $1 != compile* || ${stages[-1]} == "$1" ]] || limit=$((limit * 2 / 3 + 1))
    deadline[$1]=$((SECONDS + limit))
}

start() {
    local limit=$((deadline[$1] - SECONDS))
    ((limit > 0 && budget - SECONDS > budget / 25)) || return 1
    [[ $1 != check && $1 != compare ]] || : >"$(log_of "$1")" # these start from the beginning
    echo "$1: at most $limit s"
    select_command "$1"
    checksum[$1]=$(cat "$results" 2>/dev/null | cksum)
    timeout --signal=INT --kill-after="$grace" "$limit" "${command[@]}" >>"$(log_of "$1")" 2>&1 &
    leader[$1]=$! started[$1]=$SECONDS
}

# A crash after a row has started is that row's, and a fresh process leaves the row out. Any other
# crash would only come again.
gets_past_a_crash() {
    is_timing "$1" && [[ -n ${started[$1]:-} && $(outcome_of "$1") == CRASHED* ]] &&
        [[ $(cat "$results" 2>/dev/null | cksum) != "${checksum[$1]}" ]]
}

finish() {
    local code outcome log passed failed counts=
    wait "${leader[$1]}" 2>/dev/null
    code=$?
    case $code in
    0 | 5) outcome=passed ;; # 5: pytest found nothing left to do
    1 | 2 | 4) outcome=FAILED ;;
    75) outcome="CRASHED with a CUDA error" ;;
    124) outcome="CUT OFF" ;;
    *) outcome="CRASHED with status $code" ;;
    esac
    # 137 is a kill: by `timeout` after the deadline, and before it for want of memory.
    ((code != 137 || SECONDS < deadline[$1])) || outcome="CUT OFF"
    kill -KILL -- "-${leader[$1]}" 2>/dev/null # a worker that outlived its stage would skew the timings
    unset "leader[$1]"
    # Counted from the lines of single cases, which are there even when a stage was killed.
    log=$(log_of "$1")
    passed=$(grep -cE '^ok  |(\] |::.* )PASSED' "$log")
    failed=$(grep -cE '^FAIL  |(\] |::.* )(FAILED|ERROR)' "$log")
    ((passed + failed == 0)) || counts=", $passed passed, $failed failed"
    # A failed test runs again, but a failed benchmark stays in the results.
    if is_timing "$1" && [[ $outcome == passed ]] && ((failed > 0)); then outcome=FAILED; fi
    echo "stage $1: $outcome in $((SECONDS - started[$1])) s$counts" >>"$progress"
    if gets_past_a_crash "$1"; then
        "$python" -m benchmarks.run_file "$results" --crash "its process ${outcome/CRASHED/crashed}"
        # pytest could not report this one, and it has to count as failed.
        ((code == 75)) || printf '\n[%s] FAILED: a process %s\n' "$1" "${outcome/CRASHED/crashed}" >>"$log"
    fi
}

stages=("${named[@]}")
if ((${#named[@]} == 0)); then
    for stage in "${all_stages[@]}"; do is_finished "$stage" || stages+=("$stage"); done
fi
for ((i = 0; i < ${#stages[@]}; i++)); do
    together=("${stages[i]}")
    # Inductor traces on the CPU while the check has the GPU, and the lock holds back its autotuning.
    [[ ${stages[*]:i:2} != "check compile-headline" ]] || together+=("${stages[++i]}")
    for stage in "${together[@]}"; do
        allot "$stage"
        start "$stage"
    done
    for stage in "${together[@]}"; do [[ -z ${leader[$stage]:-} ]] || finish "$stage"; done
    while gets_past_a_crash "${stages[i]}" && start "${stages[i]}"; do finish "${stages[i]}"; done
done

status=0 unfinished=0
((${#named[@]} > 0)) || named=("${all_stages[@]}")
{
    echo
    ((gpus > 0)) || echo "No GPU: this was a rehearsal."
    if [[ -f $results ]]; then
        [[ ! -f $out/check.log ]] || "$python" -m benchmarks.run_file "$results" --check "$out/check.log"
        "$python" benchmarks/summary.py "$results" | cut -c 1-150
        [[ $(outcome_of check) == passed* ]] ||
            echo "WARNING: fastattn check has not passed, so these rows may time wrong kernels."
    fi
    for stage in "${named[@]}"; do
        outcome=$(outcome_of "$stage") log=$(log_of "$stage")
        echo "$stage: ${outcome:-not started}"
        if [[ $stage != compile* ]]; then # the timing compiles whatever these have left
            [[ $outcome == passed* ]] || status=1
            is_finished "$stage" || unfinished=1
        fi
        if [[ -n $outcome && $outcome != passed* ]]; then
            details=$(grep -E '^FAIL  |\] (FAILED|ERROR)|^FAILED ' "$log" || tail -n 3 "$log")
            head -n 5 <<<"$details" | cut -c 1-150 | sed 's/^/    /'
        elif [[ -n $outcome && $stage == compare ]]; then
            grep -E '^ (launches|step time|peak memory)' "$log" | tr -s ' ' | sed 's/^/   /'
        fi
    done
    ((unfinished == 0)) || echo "Unfinished: run the same command again to go on."
} >"$out/summary.txt" 2>&1
cat "$out/summary.txt"
exit "$status"
