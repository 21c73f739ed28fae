/* flags.c: the command line's flags, as one table that the parser, the help and the completions read.
 *
 * The names are vLLM's. SGLang's and llama.cpp's for the same things work too, so that a launch line from a
 * model card can be pasted as it is.
 *
 *   1. The table
 *   2. Finding a flag
 *   3. Reading its value
 *   4. The whole line */
#include <stdlib.h>

#include "api/commands.h"

// ---- 1. The table -----------------------------------------------------------

typedef enum {
    // These set a member of Settings.
    ON,
    OFF,
    INTEGER,  // perhaps with K, M or G
    BYTES,    // the same, in 64 bits
    NUMBER,
    STRING,
    CHOICE,  // an enum: the value's place among the choices
    LAST,    // a bool: was it the last of the choices?
    OBJECT,  // JSON, merged into an object. Also --flag.key VALUE
    LIST,    // JSON, or one more string
    NOTED,   // a bool: was it given? Its value is needless

    // These do not.
    FIELD,     // a default for the field of a request that is named like the flag
    PASTED,    // another engine's, whose value pasted.c translates
    NEEDLESS,  // accepted, since ponder does that anyway or it changes nothing
    UNHEEDED,  // accepted, with a warning
    HEADING,   // no flag, but the topic of the rows that follow
} FlagKind;

typedef struct {
    const char *names;  // with spaces between. --help shows the first. A * at the end stands for any rest
    const char *value;  // as --help shows it: in brackets if it is optional. NULL if the flag takes none
    int commands;       // that have this flag
    FlagKind kind;
    size_t offset;       // of its member in Settings
    double least, most;  // of a number
    const char *help;    // NULL keeps it out of --help
} Flag;

// Beside the commands, LATE marks a flag that is newer than release 0.1.0, whose shortened names keep their
// meaning.
enum { LATE = 1 << 16, ALL = LATE - 1 };
enum { TALK = SERVE | CHAT | RUN, LOAD = TALK | BENCH | PERPLEXITY | TRACE };
enum { WITH_MODEL = LOAD | PULL | REMOVE | TOKENIZE | TEMPLATE };
#define AT(member) offsetof(Settings, member)

// clang-format off
static const Flag flags[] = {
    {"", NULL, ALL, HEADING, 0, 0, 0, "The server"},
    {"--host", "HOST", SERVE, STRING, AT(server.host), 0, 0, "the address to listen on (127.0.0.1)"},
    {"--port", "N", SERVE, INTEGER, AT(server.port), 0, 65535, "the port (8000); 0 takes a free one"},
    {"--api-key", "KEY", SERVE, STRING, AT(server.api_key), 0, 0, "require this key (or set PONDER_API_KEY)"},
    {"--allowed-origins", "ORIGIN", SERVE, LIST, AT(origins), 0, 0, "web pages that may call the server; * is any"},
    {"--served-model-name --alias -a", "NAME", SERVE, STRING, AT(service.name), 0, 0, "the name in replies"},
    {"--max-num-seqs --max-running-requests --parallel -np", "N", SERVE, INTEGER, AT(engine.max_num_seqs), -1, 1024,
     "replies in progress at once (64)"},
    {"--max-queued-requests", "N", SERVE, INTEGER, AT(engine.max_queue), 1, 1e5, "replies waiting before a 503 (1024)"},
    {"--request-memory-bytes", "BYTES", SERVE, BYTES, AT(engine.request_memory_bytes), 1 << 20, 1e15,
     "for all requests (a quarter of free memory)"},
    {"--max-connections", "N", SERVE, INTEGER, AT(server.max_connections), 1, 1e5, "connections at once (2048)"},
    {"--timeout", "SECONDS", SERVE, NUMBER, AT(server.timeout), 0.01, 1e6, "how long a client may stall (60)"},
    {"--sse-keep-alive-interval --sse-ping-interval", "SECONDS", SERVE, NUMBER, AT(service.keep_alive), 0, 1e6,
     "send a comment after this much silence (15); 0 never"},
    {"--enable-force-include-usage", NULL, SERVE, ON, AT(service.force_usage), 0, 0, "usage in every chunk"},
    {"--stream-response-default-include-usage", NULL, SERVE, ON, AT(service.default_usage), 0, 0, NULL},
    {"--enable-tokenizer-info-endpoint", NULL, SERVE, ON, AT(service.tokenizer_info), 0, 0, "serve /tokenizer_info"},
    {"--log-requests --enable-log-requests", NULL, SERVE, ON, AT(log_requests), 0, 0, "log prompts and replies too"},
    {"--log-requests-level", "0-3", SERVE, INTEGER, AT(log_requests_level), 0, 3, "2 cuts them short (default), 3 not"},
    {"--disable-log-requests", NULL, SERVE, ON, AT(no_log), 0, 0, "log nothing for a request"},

    {"", NULL, ALL, HEADING, 0, 0, 0, "The prompt"},
    {"--system", "TEXT", CHAT | RUN | TRACE, STRING, AT(system), 0, 0, "a system prompt"},
    {"--raw", NULL, RUN, ON, AT(raw), 0, 0, "continue the prompt as it is, with no chat template"},
    {"--chat-template --chat-template-file", "FILE", TALK | TEMPLATE | TRACE, STRING, AT(chat_template), 0, 0,
     "a Jinja template in place of the model's"},
    {"--default-chat-template-kwargs --chat-template-kwargs", "JSON", TALK | TEMPLATE | TRACE, OBJECT, AT(variables), 0, 0,
     "variables for the template"},

    {"", NULL, ALL, HEADING, 0, 0, 0, "The reply"},
    {"--max-tokens", "N", TALK, FIELD, 0, 0, 0, "the limit of a reply that sets none, thinking included"},
    {"--n-predict --predict -n", "N", TALK, FIELD, 0, 0, 0, NULL},
    {"--temperature --temp", "X", TALK, FIELD, 0, 0, 0, "0 is greedy. These default to the model's advice"},
    {"--top-k", "N", TALK, FIELD, 0, 0, 0, "draw from the N likeliest tokens"},
    {"--top-p", "X", TALK, FIELD, 0, 0, 0, "draw from the likeliest tokens that add up to X"},
    {"--min-p", "X", TALK, FIELD, 0, 0, 0, "drop tokens under X times the likeliest"},
    {"--repetition-penalty --repeat-penalty", "X", TALK, FIELD, 0, 0, 0, "above 1 discourages tokens already seen"},
    {"--presence-penalty", "X", TALK, FIELD, 0, 0, 0, "taken off the logit of each token in the reply"},
    {"--frequency-penalty", "X", TALK, FIELD, 0, 0, 0, "the same, for each of its uses"},
    {"--seed", "N", CHAT | RUN, FIELD, 0, 0, 0, "the same seed gives the same reply"},
    {"--stop", "TEXT", CHAT | RUN, FIELD, 0, 0, 0, "end the answer at this text; may be repeated"},
    {"--generation-config", "auto|vllm", TALK, LAST, AT(neutral_sampling), 0, 0, "vllm ignores the model's advice"},
    {"--sampling-defaults", "model|openai", SERVE, LAST, AT(neutral_sampling), 0, 0, NULL},
    {"--override-generation-config", "JSON", SERVE, OBJECT, AT(fields), 0, 0, "defaults for any request fields"},

    {"", NULL, ALL, HEADING, 0, 0, 0, "Thinking"},
    {"--thinking-budget --reasoning-budget", "N", TALK, FIELD, 0, 0, 0, "end the thinking after N tokens"},
    {"--reasoning-budget-message", "TEXT", TALK, FIELD, 0, 0, 0, "the last words of a thought that is ended so"},
    {"--reserve-answer-tokens", "N", TALK, FIELD, 0, 0, 0, "end the thinking while N of the reply's tokens remain"},
    {"--reasoning-effort", "LEVEL", TALK, FIELD, 0, 0, 0, "none turns thinking off; low, medium, high..."},
    {"--reasoning-parser", "[X]", SERVE, NOTED, AT(expects_thoughts), 0, 0, NULL},
    {"--tool-call-parser", "[X]", SERVE, NOTED, AT(expects_calls), 0, 0, NULL},
    {"--reasoning", "on|off|auto", TALK, FIELD, 0, 0, 0, NULL},
    {"--reasoning-format", "FORMAT", SERVE, FIELD, 0, 0, 0, NULL},

    {"", NULL, ALL, HEADING, 0, 0, 0, "Inspecting and measuring"},
    {"--pieces", NULL, TOKENIZE, ON, AT(pieces), 0, 0, "print each token's text, not its id"},
    {"--decode", NULL, TOKENIZE, ON, AT(decode), 0, 0, "the reverse: a JSON array of ids to text"},
    {"--suite", "model|stream|tokenizer", BENCH, CHOICE, AT(suite), 0, 0, "what to time; tokenizer reads stdin"},
    {"--prompt-tokens", "N", BENCH, INTEGER, AT(prompt_tokens), 0, 1 << 20, "to prefill (512); 0 skips it"},
    {"--decode-tokens", "N", BENCH, INTEGER, AT(decode_tokens), 0, 1 << 20, "to decode (64); 0 skips it"},
    {"--streams", "N", BENCH, INTEGER, AT(streams), 0, 256, "also decode N sequences at once (8)"},
    {"--depth", "N", BENCH, INTEGER, AT(depth), 0, 1 << 20, "tokens already there when decoding starts (0)"},
    {"--window", "N", PERPLEXITY, INTEGER, AT(window), 2, 1 << 20, "tokens scored together (1024)"},
    {"--against", "MODEL", PERPLEXITY | LATE, STRING, AT(against), 0, 0,
     "give the KL divergence from this model, as it is stored"},
    {"--chat", NULL, TRACE, ON, AT(as_chat), 0, 0, "write the prompt as a user's turn, with the chat template"},
    {"--lens", NULL, TRACE, ON, AT(lens), 0, 0, "show what each layer would predict at each position"},
    {"--output -o", "FILE", TRACE, STRING, AT(output), 0, 0, "write the tensors to this safetensors file"},
    {"--against", "FILE", TRACE, STRING, AT(against), 0, 0,
     "name the first layer that differs from this trace; MODEL may be a trace too"},
    {"--json", NULL, BENCH | PERPLEXITY | LIST_MODELS, ON, AT(json), 0, 0, "print one JSON object a line"},

    {"", NULL, ALL, HEADING, 0, 0, 0, "The model"},
    {"--download-dir", "FOLDER", WITH_MODEL | LIST_MODELS | LATE, STRING, AT(download_dir), 0, 0,
     "where models are kept (or set PONDER_MODELS)"},
    {"--quantization -q", "none|fp8|int8|int4", LOAD, CHOICE, AT(engine.quantization), 0, 0,
     "convert the weights at load"},
    {"--load-format", "auto|safetensors|dummy", LOAD, LAST, AT(engine.dummy_weights), 0, 0, "dummy makes random weights"},
    {"--max-model-len --context-length --ctx-size -c", "N", LOAD, INTEGER, AT(engine.max_model_len), -1, 1 << 24,
     "the longest prompt plus reply (the model's)"},
    {"--hf-overrides --json-model-override-args", "JSON", LOAD | PULL, OBJECT, AT(overrides), 0, 0, "changes to config.json"},
    {"--steer", "FILE[:SCALE]", TALK | TRACE | LATE, STRING, AT(engine.steer), 0, 0,
     "add the file's hidden_states.N vectors to the residual stream"},
    {"--model --model-path --hf-repo -hf -m", "MODEL", WITH_MODEL, STRING, AT(model), 0, 0, NULL},

    {"", NULL, ALL, HEADING, 0, 0, 0, "Speed and memory"},
    {"--device", "auto|cpu|cuda|plain", LOAD, CHOICE, AT(engine.device), 0, 0,
     "auto takes a GPU if one works; plain is the slow loops of run.c"},
    {"--threads -t", "N", LOAD, INTEGER, AT(engine.threads), -1, 1024, "CPU threads (the cores available)"},
    {"--speculate", "none|ngram|mtp|auto", TALK, CHOICE, AT(engine.speculate), 0, 0,
     "guess ahead; on a CPU replies stay the same (auto)"},
    {"--num-speculative-tokens", "N", TALK, INTEGER, AT(engine.max_drafts), 1, 15, "the most guesses a step (15; mtp 3)"},
    {"--max-num-batched-tokens --chunked-prefill-size --batch-size -b", "N", LOAD, INTEGER,
     AT(engine.max_num_batched_tokens), -1, 1 << 20, "tokens in a step (512; GPU 2048)"},
    {"--kv-cache-memory-bytes", "BYTES", LOAD, BYTES, AT(engine.cache_bytes), 1, 1e15, "the size of the cache"},
    {"--no-enable-prefix-caching --disable-radix-cache", NULL, TALK, ON, AT(engine.no_prefix_caching), 0, 0,
     "compute every prompt anew"},
    {"--enable-prefix-caching", NULL, TALK, OFF, AT(engine.no_prefix_caching), 0, 0, NULL},
    {"--prefix-cache-dir", "FOLDER", TALK | LATE, STRING, AT(engine.prefix_cache_dir), 0, 0,
     "keep cached prefixes here for the next start"},
    {"--prefix-cache-dir-bytes", "BYTES", TALK | LATE, BYTES, AT(engine.prefix_cache_dir_bytes), 1, 1e15,
     "the most that folder may hold (10G)"},

    {"", NULL, ALL, HEADING, 0, 0, 0, "On a GPU"},
    {"--gpu-memory-utilization --mem-fraction-static", "X", LOAD, NUMBER, AT(engine.gpu_memory_utilization), 0.01, 1,
     "the share of a GPU's memory to use (0.9)"},
    {"--pipeline-parallel-size -pp --pp-size", "N", LOAD | LATE, INTEGER, AT(engine.pipeline_parallel_size), -1, 64,
     "share the layers out among N GPUs"},
    {"--kv-cache-dtype", "auto|fp8", LOAD | LATE, PASTED, 0, 0, 0, "fp8 halves a GPU's cache"},
    {"--fp8-prompts", NULL, LOAD | LATE, ON, AT(engine.fp8_prompts), 0, 0,
     "round long prompts' activations to FP8, on sm_89 and sm_120"},
    {"--enforce-eager --disable-cuda-graph", NULL, LOAD | LATE, ON, AT(engine.enforce_eager), 0, 0, "use no CUDA graphs"},

    {"", NULL, ALL, HEADING, 0, 0, 0, "Help"},
    {"--help -h", NULL, ALL, ON, AT(help), 0, 0, "show this"},

    // Release 0.1.0 took these shortened names, which newer flags would make ambiguous.
    {"--hf --hf-", "MODEL", PULL, STRING, AT(model), 0, 0, NULL},
    {"--disable-c --disable-cu", NULL, SERVE, ON, AT(engine.enforce_eager), 0, 0, NULL},

    {"--rope-scaling", "X", LOAD | LATE, PASTED, 0, 0, 0, NULL},
    {"--rope-theta --rope-freq-base", "X", LOAD | LATE, PASTED, 0, 0, 0, NULL},
    {"--rope-scale", "X", LOAD | LATE, PASTED, 0, 0, 0, NULL},
    {"--yarn-orig-ctx", "X", LOAD | LATE, PASTED, 0, 0, 0, NULL},
    {"--speculative-config -sc", "[X]", SERVE | LATE, PASTED, 0, 0, 0, NULL},
    {"--speculative-algorithm --speculative-algo", "[X]", SERVE | LATE, PASTED, 0, 0, 0, NULL},
    {"--speculative-num-steps", "[X]", SERVE | LATE, PASTED, 0, 0, 0, NULL},

    {"--enable-auto-tool-choice --jinja --trust-remote-code --language-model-only --enable-metrics "
     "--enable-chunked-prefill --enable-prompt-tokens-details --enable-cache-report --disable-log-stats "
     "--enable-reasoning --no-enable-log-requests --metrics --no-mmap",
     NULL, SERVE, NEEDLESS, 0, 0, 0, NULL},
    {"--attention-backend --limit-mm-per-prompt --mm-encoder-tp-mode "
     "--mm-processor-cache-type --flash-attn -fa --n-gpu-layers -ngl --ubatch-size -ub "
     "--log-level --uvicorn-log-level --swap-space",
     "[X]", SERVE, NEEDLESS, 0, 0, 0, NULL},
    {"--enable-expert-parallel -ep --enable-ep-moe --enable-eplb --enable-dp-attention --enable-dp-lm-head "
     "--async-scheduling --no-async-scheduling --disable-custom-all-reduce --enable-torch-compile --enable-mixed-chunk "
     "--calculate-kv-scales --disable-uvicorn-access-log --disable-shared-experts-fusion --no-context-shift --mlock "
     "--cont-batching -cb --no-warmup",
     NULL, SERVE | LATE, NEEDLESS, 0, 0, 0, NULL},
    {"--distributed-executor-backend --compilation-config -cc --block-size --page-size --cuda-graph-max-bs "
     "--max-cudagraph-capture-size --max-seq-len-to-capture --moe-runner-backend --mm-processor-cache-gb "
     "--media-io-kwargs --mamba-cache-mode --mamba-scheduler-strategy --max-prefill-tokens --split-mode -sm --color "
     "--speculative-eagle-topk --speculative-num-draft-tokens",
     "[X]", SERVE | LATE, NEEDLESS, 0, 0, 0, NULL},
    {"--data-parallel-size -dp --dp --dp-size --expert-parallel-size --ep --ep-size --tokenizer-mode --config-format "
     "--cpu-offload-gb --mamba-ssm-cache-dtype",
     "[X]", SERVE | LATE, UNHEEDED, 0, 0, 0, NULL},
    {"--tensor-parallel-size -tp --tp --tp-size --dtype --cache-type-k -ctk --cache-type-v -ctv "
     "--revision --seed --reasoning-config --speculative-*",
     "[X]", SERVE, UNHEEDED, 0, 0, 0, NULL},
};
// clang-format on

// ---- 2. Finding a flag ------------------------------------------------------

static int first_name_length(const Flag *flag) { return (int)strcspn(flag->names, " "); }

typedef enum { NO_MATCH, BEGINS_A_NAME, IS_A_NAME } NameMatch;

static NameMatch match_name(const Flag *flag, const char *given) {
    NameMatch match = NO_MATCH;
    const char *name = flag->names;
    while (*name) {
        size_t length = strcspn(name, " ");
        if (name[length - 1] == '*') {
            if (!strncmp(name, given, length - 1)) return IS_A_NAME;
        } else if (starts_with(name, given)) {
            if (strlen(given) == length) return IS_A_NAME;
            match = BEGINS_A_NAME;
        }
        name += length + strspn(name + length, " ");
    }
    return match;
}

// Is the flag's name that of `other` with one more word, as --log-requests-level is of --log-requests?
static bool extends(const Flag *flag, const Flag *other) {
    char stem[64];
    snprintf(stem, sizeof stem, "%.*s", first_name_length(flag), flag->names);
    *strrchr(stem, '-') = 0;
    return match_name(other, stem) == IS_A_NAME;
}

// A long name may be cut short, if only one flag then fits, or one and those that extend it.
static const Flag *find_flag(int command, const char *name) {
    const Flag *begun[2] = {NULL};  // among the first release's flags, and among the late ones
    int n_begun[2] = {0};
    for (const Flag *flag = flags; flag < flags + COUNT(flags); flag++) {
        if (!(flag->commands & command)) continue;
        NameMatch match = match_name(flag, name);
        if (match == IS_A_NAME) return flag;
        if (match == NO_MATCH || !starts_with(name, "--")) continue;

        int age = flag->commands & LATE ? 1 : 0;
        if (begun[age] && extends(flag, begun[age])) continue;
        begun[age] = flag;
        n_begun[age]++;
    }
    int age = n_begun[0] ? 0 : 1;
    return n_begun[age] == 1 ? begun[age] : NULL;
}

bool next_shown_flag(ShownFlag *shown, int *place, int commands) {
    while (*place < (int)COUNT(flags)) {
        const Flag *flag = &flags[*place];
        ++*place;
        if (flag->kind == HEADING) {
            shown->topic = flag->help;
        } else if (flag->commands & commands && flag->help) {
            const char *rest = flag->names + first_name_length(flag);
            snprintf(shown->name, sizeof shown->name, "%.*s", first_name_length(flag), flag->names);
            shown->other_names = rest + strspn(rest, " ");
            const char *last_name = strrchr(rest, ' ');
            shown->short_name = last_name && strlen(last_name + 1) == 2 ? last_name + 1 : NULL;
            shown->value = flag->value;
            shown->help = flag->help;
            shown->commands = flag->commands & ALL;
            return true;
        }
    }
    return false;
}

// ---- 3. Reading its value ---------------------------------------------------

// As in vLLM, 1k is 1000 and 1K is 1024. Returns 0 for a letter that is no unit.
static double unit_size(char letter) {
    switch (letter) {
    case 'k': return 1e3;
    case 'm': return 1e6;
    case 'g': return 1e9;
    case 'K': return 1 << 10;
    case 'M': return 1 << 20;
    case 'G': return 1 << 30;
    default: return 0;
    }
}

static bool read_number(double *out, const Flag *flag, const char *text, Error *error) {
    // Where -1 asks for the default, so do 0 and "auto".
    if (flag->least < 0 && !strcmp(text, "auto")) {
        *out = 0;
        return true;
    }

    char *end;
    *out = strtod(text, &end);
    bool has_digits = end > text;
    bool must_be_whole = flag->kind != NUMBER;
    if (must_be_whole && unit_size(*end)) {
        *out = floor(*out * unit_size(*end));
        end++;
    }

    bool is_in_range = *out >= flag->least && *out <= flag->most;
    if (has_digits && !*end && is_in_range && (!must_be_whole || *out == floor(*out))) return true;
    return fail(error, "takes a %snumber from %.15g to %.15g, not %s", must_be_whole ? "whole " : "",
                flag->least, flag->most, text);
}

// The place of the text among choices such as "a|b|c", or -1.
static int find_choice(const char *choices, const char *text) {
    for (int place = 0;; place++) {
        size_t length = strcspn(choices, "|");
        if (slice_is((Slice){.data = choices, .length = length}, text)) return place;
        if (!choices[length]) return -1;
        choices += length + 1;
    }
}

static bool read_choice(int *place, const Flag *flag, const char *text, Error *error) {
    *place = find_choice(flag->value, text);
    if (*place < 0) return fail(error, "takes %s, not %s", flag->value, text);
    return true;
}

static cJSON *json_or_string(const char *text) {
    cJSON *value = json_parse(text, strlen(text), &(Error){0});
    return value ? value : cJSON_CreateString(text);
}

// `keys` is what followed the flag's name: nothing, or ".a.b" for {"a": {"b": value}}.
static bool merge_object(cJSON *object, char *keys, const char *text, Error *error) {
    cJSON *value = json_or_string(text);

    // Wrap the value in an object for each key, from the last to the first.
    char *dot;
    while ((dot = strrchr(keys, '.'))) {
        cJSON *outer = cJSON_CreateObject();
        json_set(outer, dot + 1, value);
        value = outer;
        *dot = 0;
    }

    bool ok = cJSON_IsObject(value);
    if (ok) {
        json_merge(object, value);
    } else {
        error_set(error, "takes a JSON object, not %s", text);
    }
    cJSON_Delete(value);
    return ok;
}

static void extend_list(cJSON *list, const char *text) {
    cJSON *value = json_or_string(text);
    if (cJSON_IsArray(value)) {
        while (value->child) cJSON_AddItemToArray(list, cJSON_DetachItemFromArray(value, 0));
    } else {
        cJSON_AddItemToArray(list, cJSON_CreateString(text));
    }
    cJSON_Delete(value);
}

static void replace_char(char *string, char from, char to) {
    for (char *c = string; *c; c++)
        if (*c == from) *c = to;
}

// --top-k sets the default of top_k, and so on. The value is checked later, as a part of a request.
static bool set_field(Settings *s, const Flag *flag, const char *text, Error *error) {
    char name[32];
    snprintf(name, sizeof name, "%.*s", first_name_length(flag) - 2, flag->names + 2);
    replace_char(name, '-', '_');

    if (!strcmp(name, "stop")) {
        if (!json_get(s->fields, name)) json_set(s->fields, name, cJSON_CreateArray());
        cJSON_AddItemToArray(json_get(s->fields, name), cJSON_CreateString(text));
    } else if (!strcmp(name, "reasoning_budget_message")) {
        json_set(s->fields, name, cJSON_CreateString(text));  // even if it reads as a number
    } else if (!strcmp(name, "reasoning")) {
        // llama.cpp's switch is a variable of the template.
        int place;
        if (!read_choice(&place, flag, text, error)) return false;
        if (!strcmp(text, "auto")) return true;
        json_set(s->variables, "enable_thinking", cJSON_CreateBool(!strcmp(text, "on")));
        json_set(s->variables, "thinking", cJSON_CreateBool(!strcmp(text, "on")));  // DeepSeek's name for it
    } else if (text[0] == '.') {
        json_set(s->fields, name, cJSON_CreateNumber(strtod(text, NULL)));  // .5 is no JSON
    } else {
        json_set(s->fields, name, json_or_string(text));
    }
    return true;
}

static void warn_unheeded(const char *name, const char *value) {
    const char *advice = strstr(name, "spec") ? ". See --speculate" : "";
    fprintf(stderr, "ponder: warning: %s %s is not honoured%s\n", name, value, advice);
}

static bool set_pasted(Settings *s, const Flag *flag, char *keys, const char *text, Error *error) {
    char name[32];
    snprintf(name, sizeof name, "%.*s", first_name_length(flag), flag->names);

    // --speculative-config.method mtp is --speculative-config '{"method": "mtp"}'.
    cJSON *value = *keys ? cJSON_CreateObject() : json_or_string(text);
    if (*keys) merge_object(value, keys, text, error);

    Translation outcome = pasted_translate(s, name, value, error);
    cJSON_Delete(value);
    if (outcome == NOT_HONOURED) warn_unheeded(name, text);
    return outcome != BAD_VALUE;
}

static bool set_flag(Settings *s, const Flag *flag, char *keys, const char *text, Error *error) {
    if (flag->kind == PASTED) return set_pasted(s, flag, keys, text, error);

    // Check the value.
    int place = 0;
    double number = 0;
    if (flag->kind == CHOICE || flag->kind == LAST) {
        if (!read_choice(&place, flag, text, error)) return false;
    } else if (flag->kind == INTEGER || flag->kind == BYTES || flag->kind == NUMBER) {
        if (!read_number(&number, flag, text, error)) return false;
    }
    bool is_ignored = flag->kind == NEEDLESS || flag->kind == UNHEEDED;
    if (*keys && flag->kind != OBJECT && !is_ignored) return fail(error, "has no members");
    if (flag->kind == STRING && !*text) return fail(error, "must not be empty");

    // Store it.
    void *member = (char *)s + flag->offset;
    switch (flag->kind) {
    case ON:
    case NOTED: *(bool *)member = true; break;
    case OFF: *(bool *)member = false; break;
    case INTEGER: *(int *)member = (int)fmax(number, 0); break;  // -1, like 0, asks for the default
    case BYTES: *(int64_t *)member = (int64_t)number; break;
    case NUMBER: *(double *)member = number; break;
    case STRING: *(const char **)member = text; break;
    case CHOICE: *(int *)member = place; break;
    case LAST: *(bool *)member = !strcmp(text, strrchr(flag->value, '|') + 1); break;
    case OBJECT: return merge_object(*(cJSON **)member, keys, text, error);
    case LIST: extend_list(*(cJSON **)member, text); break;
    case FIELD: return set_field(s, flag, text, error);
    case PASTED:
    case NEEDLESS:
    case HEADING:
    case UNHEEDED: break;
    }
    return true;
}

// ---- 4. The whole line ------------------------------------------------------

static const char *take_argument(char ***arguments) {
    const char *argument = **arguments;
    ++*arguments;
    return argument;
}

// A flag's value follows an = sign, or is the next argument. Returns "" if it has none, or NULL on failure.
static const char *take_value(const Flag *flag, const char *name, const char *equals, char ***arguments,
                              Error *error) {
    if (!flag->value) {
        if (!equals) return "";
        error_set(error, "%s takes no value", name);
        return NULL;
    }
    if (equals) return equals + 1;

    const char *next = **arguments;
    bool is_optional = flag->value[0] == '[';
    if (is_optional && (!next || next[0] == '-')) return "";
    if (next) return take_argument(arguments);
    error_set(error, "%s needs a value: %s", name, flag->value);
    return NULL;
}

// With --quantization, other engines name how a checkpoint is already stored, which ponder sees for itself.
static bool names_stored_format(const Flag *flag, const char *value) {
    static const char formats[] = "awq|awq_marlin|gptq|gptq_marlin|bitsandbytes|compressed-tensors|modelopt";
    return flag->offset == AT(engine.quantization) && find_choice(formats, value) >= 0;
}

// Reads --flag, --flag VALUE or --flag=VALUE, and moves past it.
static bool read_flag(Settings *s, int command, char ***arguments, Error *error) {
    // In --hf_overrides.a.b=1, `whole` is --hf_overrides.a.b, the name --hf-overrides, and the keys .a.b
    const char *given = take_argument(arguments);
    char whole[256], name[256];
    snprintf(whole, sizeof whole, "%.*s", (int)strcspn(given, "="), given);
    char *keys = whole + strcspn(whole, ".");
    snprintf(name, sizeof name, "%.*s", (int)(keys - whole), whole);
    replace_char(name, '_', '-');

    const Flag *flag = find_flag(command, name);
    if (!flag) return fail(error, "%s is not a flag of this command. See --help", name);
    const char *value = take_value(flag, name, strchr(given, '='), arguments, error);
    if (!value) return false;

    // A flag that ponder cannot honour needs no warning if it asks for what happens anyway.
    bool is_unheeded = flag->kind == UNHEEDED && find_choice("1|auto|main", value) < 0;
    if (is_unheeded || names_stored_format(flag, value)) {
        warn_unheeded(whole, value);
        return true;
    }

    if (!set_flag(s, flag, keys, value, error)) return fail(error, "%s %s", name, error->message);
    return true;
}

// An argument that is no flag.
static bool read_operand(Settings *s, int command, const char *argument, Error *error) {
    // vLLM takes several served names. Here any name is answered, so those after the first are skipped.
    if (command == SERVE && s->model && s->service.name) return true;

    if (command & WITH_MODEL && !s->model) {
        s->model = argument;
    } else if (command == COMPLETIONS && !s->shell) {
        s->shell = argument;
    } else if (command & (RUN | TRACE) && !strcmp(argument, "-")) {
        s->wants_stdin = true;
    } else if (command & (RUN | TRACE) && !s->prompt) {
        s->prompt = argument;
    } else if (command & (RUN | TRACE)) {
        return fail(error, "one argument too many: %s. Put the prompt in quotes", argument);
    } else {
        return fail(error, "one argument too many: %s. See --help", argument);
    }
    return true;
}

static void conclude_defaults(Settings *s) {
    // To ignore the checkpoint's advice, give each field that it could set a default that does nothing.
    static const struct {
        const char *name;
        double value;
    } neutral[] = {{"temperature", 1},
                   {"top_p", 1},
                   {"top_k", 0},
                   {"min_p", 0},
                   {"repetition_penalty", 1},
                   {"presence_penalty", 0},
                   {"frequency_penalty", 0}};
    for (size_t i = 0; s->neutral_sampling && i < COUNT(neutral); i++)
        if (!json_get(s->fields, neutral[i].name))
            json_set(s->fields, neutral[i].name, cJSON_CreateNumber(neutral[i].value));

    // --override-generation-config may use the name that generation_config.json does.
    json_copy(s->fields, "max_tokens", s->fields, "max_new_tokens");

    // Moved to the template's own variables, these are joined with a request's, and not replaced by them.
    const cJSON *variables = json_get(s->fields, "chat_template_kwargs");
    if (cJSON_IsObject(variables)) {
        json_merge(s->variables, variables);
        cJSON_DeleteItemFromObjectCaseSensitive(s->fields, "chat_template_kwargs");
    }
}

// Hands what the flags have gathered to the engine, the server and the service.
static void conclude_options(Settings *s) {
    if (s->overrides->child) json_write(&s->overrides_text, s->overrides, NULL);
    s->engine.hf_overrides = s->overrides_text.data;

    if (s->download_dir) setenv("PONDER_MODELS", s->download_dir, true);

    s->server.origins = s->origins;

    s->service.defaults = s->fields;
    s->service.root = s->model;
    if (!s->service.name) s->service.name = s->model;
    if (s->no_log) {
        s->service.log_level = 0;
    } else {
        s->service.log_level = s->log_requests ? MAX(s->log_requests_level, 1) : 1;
    }
}

// A key that was read from a file ends with a line end, which no header can hold. And an empty one is more
// often a secret that failed to arrive than a wish for an open server.
static bool conclude_api_key(Settings *s, Error *error) {
    const char *source = "--api-key";
    const char *given = s->server.api_key;
    if (!given) {
        source = getenv("PONDER_API_KEY") ? "PONDER_API_KEY" : "VLLM_API_KEY";
        given = getenv(source);
    }
    if (!given) return true;

    static const char white[] = " \t\r\n";
    given = without_byte_order_mark(slice_of(given)).data;
    Text *key = &s->api_key;
    text_put(key, given + strspn(given, white));
    while (key->length && strchr(white, key->data[key->length - 1])) text_truncate(key, key->length - 1);

    if (!key->length)
        return fail(error, "%s is empty. Give it a key, or leave it unset to need none", source);
    if (strpbrk(key->data, "\r\n"))
        return fail(error, "%s has several lines, which no client can send", source);
    s->server.api_key = key->data;
    return true;
}

static Settings default_settings(void) {
    return (Settings){
        .server = {.host = "127.0.0.1", .port = 8000, .timeout = 60, .max_connections = 2048},
        .service.keep_alive = 15,
        .log_requests_level = 2,
        .prompt_tokens = 512,
        .decode_tokens = 64,
        .streams = 8,
        .window = 1024,
        .fields = cJSON_CreateObject(),
        .variables = cJSON_CreateObject(),
        .overrides = cJSON_CreateObject(),
        .origins = cJSON_CreateArray(),
    };
}

bool settings_read(Settings *s, int command, char **arguments, Error *error) {
    *s = default_settings();
    if (command & TALK) s->engine.speculate = SPECULATE_AUTO;

    // Nothing after "--" is a flag. Nor is "-", which stands for standard input.
    bool flags_ended = false;
    while (*arguments) {
        bool is_flag = !flags_ended && arguments[0][0] == '-' && arguments[0][1];
        if (!is_flag) {
            const char *operand = take_argument(&arguments);
            if (!read_operand(s, command, operand, error)) return false;
        } else if (!strcmp(*arguments, "--")) {
            flags_ended = true;
            arguments++;
        } else if (!read_flag(s, command, &arguments, error)) {
            return false;
        }
    }

    conclude_defaults(s);
    pasted_conclude(s);
    conclude_options(s);
    if (s->help) return true;

    if (command == SERVE && !conclude_api_key(s, error)) return false;
    if (command & WITH_MODEL && !s->model)
        return fail(error, "which MODEL? Give a folder, or a hub name such as Qwen/Qwen3-0.6B-FP8");
    return true;
}

void settings_free(Settings *s) {
    chat_close(s->service.chat);
    engine_close(s->service.engine);

    cJSON_Delete(s->fields);
    cJSON_Delete(s->variables);
    cJSON_Delete(s->overrides);
    cJSON_Delete(s->origins);
    text_free(&s->overrides_text);
    text_free(&s->api_key);
}
