#!/bin/sh
# gpu_check.sh [STEP...]: proves and times ponder's kernels on a card, with the programs beside this file.
#
# It needs a driver, and no compiler, network or model. A step that fails does not stop the rest. All output goes
# to $REPORT (else to gpu-report.txt, in $OUT or here), and a summary to the screen.
# The exit status is 0 if all went well, 1 if a step failed, 2 for a wrong argument, and 3 with no usable GPU.
built='the working tree'
kit=$(cd "$(dirname "$0")" && pwd)
report=${REPORT:-${OUT:-.}/gpu-report.txt}

# The steps, the most telling first, with the seconds that each is sure to get. Those add up to ALL_SECONDS. A step
# may also use what others have left, up to three times its own.
ALL_SECONDS=460
STEPS="\
card         10  The card, and the speed of its memory
start        15  The trial that ponder makes of a GPU when it starts
kernels      40  Instructions and operations against plain C
layers       40  Layers of real widths against the CPU
families     30  The same for Gemma 4, gpt-oss and DeepSeek-V3.2
serve        35  ponder serve, with the shape of Qwen3-8B-FP8
8b           30  Steps of Qwen3-8B-FP8
fp8-cache    25  The same with --kv-cache-dtype fp8
fp8-prompts  25  The same with --fp8-prompts
int4         20  The same with --quantization int4
two-cards    25  Qwen3.8-27B-FP8 with --pipeline-parallel-size 2
eager        15  ponder serve with --enforce-eager
graphs       15  ponder serve with --speculate ngram
sweep        20  Tiles and splits
27b          35  Steps of Qwen3.8-27B-FP8
moe          30  Steps of Qwen3-30B-A3B-FP8
ptx          25  The code for older cards, compiled by the driver from its PTX
sanitizer    25  compute-sanitizer"

# ---- What the steps do ----

DENSE='"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151936, "max_position_embeddings": 40960'
HYBRID='"model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17408,
    "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48, "vocab_size": 248320,
    "max_position_embeddings": 262144'
SPARSE='"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 151936, "num_experts": 128,
    "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": true, "max_position_embeddings": 40960'
# These three have real heads and widths, but fewer experts than the real ones, which take long to make up. GEMMA is
# the E4B with the 26B's experts, and SLIDING_FIRST makes two layers one of each kind.
SLIDING_FIRST='"layer_types": ["sliding_attention", "full_attention"], "max_position_embeddings": 131072'
GEMMA="$SLIDING_FIRST"', "model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10240,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
    "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 8192, "final_logit_softcapping": 30,
    "enable_moe_block": true, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 704'
OSS="$SLIDING_FIRST"', "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
    "num_local_experts": 8, "num_experts_per_tok": 4'
LATENT='"model_type": "deepseek_v32", "hidden_size": 7168, "intermediate_size": 2048, "num_attention_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048, "first_k_dense_replace": 1, "n_routed_experts": 16,
    "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "moe_intermediate_size": 256,
    "max_position_embeddings": 163840'
TWO_LAYERS='"num_hidden_layers": 2'
ALTERNATING="$HYBRID"', "full_attention_interval": 2' # so that two layers are one of each kind

# The sizes on a card. `rehearse` shrinks them.
longest=600 fp8_longest=600 sequences=64 length=200 shrunken='' flags='' patience=1
few_tests='fp8_codes embedding split norm_picks summaries experts deltanet fp8_cache wide_heads_split an_indexer_chooses' ptx_tests='fp8 layout'

rehearse() {
    longest=70 fp8_longest=257 sequences=2 length=3 patience=100 ptx_tests=fp8_codes
    flags='--threads 1 --kv-cache-memory-bytes 24M --max-num-batched-tokens 70'
    HYBRID=$ALTERNATING
    shrunken=", $TWO_LAYERS"', "hidden_size": 64, "intermediate_size": 64, "vocab_size": 256, "head_dim": 64,
        "num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 1024,
        "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16, "top_k_experts": 2, "q_lora_rank": 32,
        "n_group": 2, "topk_group": 1, "index_n_heads": 8, "index_topk": 512'
    echo "This is the emulator, at small sizes: the times mean nothing." >> "$work/summary"
}

# shape MEMBERS: makes $model a checkpoint that is only a config. Of two members with one name, the last counts.
shape() {
    echo "{$1 $shrunken, \"torch_dtype\": \"bfloat16\",
        \"quantization_config\": {\"quant_method\": \"fp8\", \"weight_block_size\": [128, 128]}}" > "$model/config.json"
}

# compare LABEL TOKENS MEMBERS [FLAG...], measure MEMBERS [FLAG...] and serve LOADS MEMBERS [FLAG...]
compare() {
    label="$1 " tokens=$2
    shape "$3, $TWO_LAYERS"
    shift 3
    try "$kit/compare" "$tokens" "$model" $flags --max-num-batched-tokens "$tokens" "$@"
}

measure() {
    shape "$1"
    shift
    try "$kit/measure" model "$model" $flags "$@"
}

serve() {
    loads=$1
    shape "$2"
    shift 2
    try "$kit/client" $sequences $length "$loads" \
        "$kit/ponder" serve "$model" --device cuda --load-format dummy --port 0 --disable-log-requests $flags "$@"
}

# A large vocabulary is slow to make up, and the step `layers` has tried it.
FEW_WORDS='"vocab_size": 8192'

# A model cannot be opened on a card that fails the trial, and then most steps would say nothing more. So look for a
# feature that is to blame, and go on without it.
try_starting() {
    shape "$DENSE, $TWO_LAYERS, $FEW_WORDS"
    last_moment=$deadline
    for off in "${PONDER_CUDA_OFF:-}" overlap graphs overlap,graphs,slabs; do
        # One that hangs must leave time for the next.
        deadline=$(($(now) + 10 * patience))
        [ $deadline -le $last_moment ] || deadline=$last_moment
        label=${off:+"without $off: "}
        try env PONDER_CUDA_OFF="$off" "$kit/ponder" bench "$model" --device cuda --load-format dummy $flags \
            --prompt-tokens 0 --decode-tokens 2 --streams 1
        [ $status = 0 ] || continue
        [ -z "$off" ] || note "ALL LATER MODELS RUN WITH PONDER_CUDA_OFF=$off"
        export PONDER_CUDA_OFF="$off"
        return
    done
}

do_step() {
    case $1 in
    card)
        try "$kit/measure" card
        if command -v nvidia-smi > /dev/null; then
            timeout 3 nvidia-smi --query-gpu=name,driver_version,ecc.mode.current,power.limit --format=csv >> "$report" 2>&1
        fi
        ;;
    start) try_starting ;;
    kernels) try env -u PONDER_EMULATOR_SM "$kit/test" ;; # on the emulator, each test chooses its own card
    layers)
        compare '8B ' $longest "$DENSE"
        compare 27B $longest "$ALTERNATING"
        compare MoE $longest "$SPARSE"
        ;;
    families)
        compare 'Gemma 4 ' $longest "$GEMMA, $FEW_WORDS"
        compare 'gpt-oss ' $longest "$OSS, $FEW_WORDS"
        compare DeepSeek $longest "$LATENT, $FEW_WORDS"
        ;;
    serve) serve one,top_k,penalty,top_p,flat "$DENSE" ;;
    8b) measure "$DENSE" ;;
    fp8-cache)
        compare '8B ' $longest "$DENSE, $FEW_WORDS" --kv-cache-dtype fp8
        compare 27B $longest "$ALTERNATING, $FEW_WORDS" --kv-cache-dtype fp8
        measure "$DENSE" --kv-cache-dtype fp8
        ;;
    fp8-prompts)
        compare '8B ' $fp8_longest "$DENSE, $FEW_WORDS" --fp8-prompts
        compare 27B $fp8_longest "$ALTERNATING, $FEW_WORDS" --fp8-prompts
        measure "$DENSE" --fp8-prompts
        ;;
    int4)
        compare '8B ' $longest "$DENSE, $FEW_WORDS" --quantization int4
        compare MoE $longest "$SPARSE, $FEW_WORDS" --quantization int4
        measure "$DENSE" --quantization int4
        ;;
    two-cards)
        compare 27B $longest "$ALTERNATING, $FEW_WORDS" --pipeline-parallel-size 2
        serve one,top_k "$HYBRID" --pipeline-parallel-size 2
        ;;
    eager) serve one,top_k "$DENSE" --enforce-eager ;;
    graphs)
        export PONDER_CUDA_LOG=1
        serve ragged "$DENSE" --speculate ngram
        unset PONDER_CUDA_LOG
        ;;
    sweep) try "$kit/measure" sweep ;;
    27b) measure "$HYBRID" ;;
    moe) measure "$SPARSE" ;;
    ptx)
        # `test` has the PTX for sm_89 too, so that an H100 can try FP8 x FP8. `compare` has only that for sm_80.
        export CUDA_FORCE_PTX_JIT=1
        try "$kit/test" $ptx_tests
        compare 'sm_80, 8B' $longest "$DENSE, $FEW_WORDS"
        unset CUDA_FORCE_PTX_JIT
        ;;
    sanitizer)
        for tool in memcheck racecheck; do
            label="$tool: "
            try compute-sanitizer --tool $tool --error-exitcode 1 "$kit/test" $few_tests
        done
        ;;
    esac
}

# Prints why this machine cannot take a step, if it cannot.
obstacle() {
    case $1 in
    fp8-prompts) grep -q 'FP8 prompts possible' "$report" || echo "this card, or this build, cannot run them" ;;
    two-cards) grep -q '^=> 1 x .*sm_' "$report" && echo "there is one card" ;;
    sanitizer)
        if [ $patience != 1 ]; then
            echo "the emulator's tests have sanitizers built in"
        elif ! command -v compute-sanitizer > /dev/null; then
            echo "compute-sanitizer is not installed"
        fi
        ;;
    esac
}

# ---- Running them ----

now() { date +%s; }
note() { echo "    $*" >> "$work/notes"; }
seconds_of() { echo "$STEPS" | awk -v name="$1" '$1 == name { print $2 }'; }
title_of() { echo "$STEPS" | sed -n "s/^$1  *[0-9]*  *//p"; }

# try COMMAND...: runs it until the step's deadline, and notes what it marks for the summary, and how it failed.
try() {
    left=$((deadline - $(now)))
    status=124
    echo "\$ $*" >> "$report"
    first=$(($(wc -l < "$report") + 1))
    if [ $left -gt 0 ]; then
        timeout -k 1 $left "$@" >> "$report" 2>&1 < /dev/null &
        running=$!
        wait $running
        status=$? running=''
    fi

    tail -n +$first "$report" > "$work/output"
    sed -n -e "s/^=> /    $label/p" -e "s/^[0-9]* passed, /    $label&/p" "$work/output" >> "$work/notes"
    if [ $status != 0 ]; then
        verdict=FAILED
        # The first failure, and the last words. There is no room for more if every step fails.
        { grep '^FAIL' "$work/output" | head -n 1; tail -n 2 "$work/output" | grep -v '^FAIL\|^=>' | tail -n 1; } |
            cut -c 1-140 | sed "s/^/    ! $label/" >> "$work/notes"
        case $status in
        124 | 137) note "! ${label}stopped at the time limit, or killed" ;;
        *) note "! ${label}exit status $status" ;;
        esac
    fi
    label=''
}

run_step() {
    own=$(seconds_of "$1")
    owed=$((owed - own))
    began=$(now)
    limit=$((started + ALL_SECONDS * patience - owed - began))
    [ $limit -le $((3 * own * patience)) ] || limit=$((3 * own * patience))
    deadline=$((began + limit))

    printf '\n==== %s\n' "$1" >> "$report"
    verdict=ok
    do_step "$1"
    [ $verdict = ok ] || failed="$failed $1"
    echo "$1: $verdict, in $(($(now) - began)) s"
    end_step "$1" "$verdict, $(($(now) - began)) s"
}

end_step() {
    echo "$1: $2. $(title_of "$1")" >> "$work/summary"
    cat "$work/notes" >> "$work/summary"
    : > "$work/notes"
}

# floor WHAT PATTERN MS: a time from the step 8b, beside what an H100 should reach. To miss it fails no step.
floor() {
    sed -n '/^==== 8b$/,/^====/p' "$report" | awk -v what="$1" -v pattern="$2" -v floor="$3" -v h100="$h100" '
        $0 ~ pattern && $9 == "ms," { ms = $8 }
        END { verdict = !h100 ? "but this is no H100" : ms <= floor ? "met" : "MISSED"
              if (ms) print what ": " ms " ms. The floor on an H100 is " floor " ms: " verdict }'
}

# The summary comes last, since whoever lent the card may keep only the end of the output.
finish() {
    h100=$(grep -c '^=> .*H100.*sm_90' "$report")
    {
        printf '\n==== Summary\n%s\n' "$heading"
        cat "$work/summary"
        floor 'One sequence' '^=> +1 x +1 tokens after +128:' 3.5
        floor 'A prompt of 2,048' '^=> +1 x 2048 tokens after +0:' 60
    } > "$work/all"
    cat "$work/all" >> "$report"

    # The tests' totals are repeated unindented, as every runner of this project prints its own.
    cat "$work/all"
    sed -n '/^==== kernels$/,/^====/p' "$report" | grep '^[0-9]* passed, '
    echo "gpu-check: $2, in $(($(now) - started)) s. The report is in $report" | tee -a "$report"
    exit "$1"
}

# Choose the steps. `card` always runs, since the others depend on what it finds.
chosen=${*:-$(echo "$STEPS" | cut -d ' ' -f 1)}
for name in $chosen; do
    [ -n "$(seconds_of "$name")" ] && continue
    printf 'usage: gpu_check.sh [STEP...]\n\nstep    seconds\n%s\n' "$STEPS" >&2
    exit 2
done

work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
trap '[ -z "$running" ] || kill $running; finish 1 "INTERRUPTED${failed:+; FAILED:$failed}"' INT TERM
model=$work/model
heading="ponder gpu-check, $(date -u '+%Y-%m-%d %H:%M UTC'), built from $built"
mkdir "$model" && touch "$work/notes" "$work/summary" && echo "$heading" > "$report" || exit 2

# Made-up weights pass through fresh memory, which huge pages make much quicker to touch.
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1
started=$(now) owed=$(seconds_of card) failed='' label='' running=''
run_step card
grep -q '^=> .*sm_' "$report" || finish 3 "no usable GPU was found, so nothing else has run"
! grep -q 'emulated GPU' "$report" || rehearse

# A step that cannot run leaves its seconds to the others.
for name in $chosen; do
    [ "$name" = card ] || [ -n "$(obstacle "$name")" ] || owed=$((owed + $(seconds_of "$name")))
done
for name in $chosen; do
    why=$(obstacle "$name")
    if [ -n "$why" ]; then
        end_step "$name" "skipped, as $why"
    elif [ "$name" != card ]; then
        run_step "$name"
    fi
done

[ -z "$failed" ] || finish 1 "FAILED:$failed"
finish 0 "no step failed"
