#!/bin/sh
# gpu_check.sh FOLDER REPORT: proves and times the kernels with the programs in FOLDER, and downloads nothing.
# Each step has a time limit, and one that fails does not stop the rest. With a card the limits add up to ten
# minutes, and the most useful steps come first.
programs=$1 report=$2 failed=
case $programs in
*emulated) card=false patience=20 ;;
*) card=true patience=1 ;;
esac

say() { echo "$@" | tee -a "$report"; }

# step SECONDS TITLE COMMAND...
step() {
    limit=$(($1 * patience)) title=$2 start=$(date +%s)
    shift 2
    say && say "==== $title"
    { timeout -k 5 "$limit" "$@" 2>&1; echo $? > "$report.status"; } | tee -a "$report"
    case $(cat "$report.status") in
    0) say "---- ok, in $(($(date +%s) - start)) s" ;;
    124 | 137) say "---- FAILED: not done in $limit s"; failed="$failed; $title" ;;
    *) say "---- FAILED"; failed="$failed; $title" ;;
    esac
    rm -f "$report.status"
}

: > "$report"
say "ponder gpu-check, $(date -u '+%Y-%m-%d %H:%M UTC'), commit $(git describe --always --dirty 2> /dev/null || echo unknown)"
if $card; then
    say "$(nvcc --version | grep release)"
    say "$(nvidia-smi --query-gpu=name,driver_version,compute_cap,memory.total,ecc.mode.current,power.limit --format=csv 2>&1)"
else
    say "This is the emulator, at small sizes: the times mean nothing."
fi

step 20 "The card, and the speed of its memory" "$programs/measure" ceiling
if [ -n "$failed" ]; then
    say && say "gpu-check found no usable GPU"
    exit 1
fi
step 90 "Instructions and operations against plain C" "$programs/test"
step 70 "Qwen3-8B-FP8" "$programs/measure" 8b
step 120 "Qwen3.8-27B-FP8" "$programs/measure" 27b
step 40 "Tiles and splits" "$programs/measure" sweep
step 60 "Qwen3-30B-A3B-FP8" "$programs/measure" moe

# One test of each kernel. On the emulator the variable does nothing, and the sanitizers are built in.
few="fp8_codes embedding split norm_picks summaries experts deltanet"
$card || few="fp8_codes"
step 70 "The code for older cards, from its PTX" env CUDA_FORCE_PTX_JIT=1 "$programs/test" $few
if $card && command -v compute-sanitizer > /dev/null; then
    step 60 "compute-sanitizer: memcheck" compute-sanitizer --tool memcheck --error-exitcode 1 "$programs/test" $few
    step 70 "compute-sanitizer: racecheck" compute-sanitizer --tool racecheck --error-exitcode 1 "$programs/test" $few
elif $card; then
    say && say "skipped memcheck and racecheck: compute-sanitizer is not installed"
fi

verdict=${failed:+FAILED$failed}
say && say "gpu-check: ${verdict:-all steps are ok}. The report is in $report"
[ -z "$failed" ]
