/* gguf_text.c: reads what a GGUF says about text: its vocabulary, chat templates and stop ids.
 *
 * A GGUF keeps a tokenizer's tables, but hardly any of its pipeline: for that it has only a name. So each
 * name is a row here, with the steps that those models' tokenizer.json has. The ids are then the same as from
 * that.
 *
 *   1. Pipelines
 *   2. Tokens
 *   3. Merges     listed, or worked out from SentencePiece's scores
 *   4. The rest   tokens with a role, templates, stop ids */
#include <stdio.h>
#include <stdlib.h>

#include "lib/unicode.h"
#include "load/gguf_model.h"
#include "load/vocabulary.h"

#define KEY(name) "tokenizer.ggml." name

// ---- 1. Pipelines -----------------------------------------------------------

#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_PATTERN(ending, number)                                                                        \
    "[^\\r\\n\\p{L}\\p{N}]?" UPPER "*" LOWER "+" ending "|[^\\r\\n\\p{L}\\p{N}]?" UPPER "+" LOWER "*" ending \
    "|" number "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define TEKKEN_PATTERN CASED_PATTERN("", "\\p{N}")
#define O200K_PATTERN CASED_PATTERN("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "\\p{N}{1,3}")
#define DEEPSEEK_PATTERN                                                                               \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|" \
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"

typedef struct {
    const char *name;       // tokenizer.ggml.pre
    const char *splits[3];  // in order
    bool nfc, ignore_merges;
    bool adds_bos;       // unless a key says otherwise
    bool of_characters;  // SentencePiece's kind of tokens, not byte-level ones
    bool by_scores;      // the file has no merges
    bool is_gemma;       // no space goes before a text, and the converter has changed some tokens
} Pipeline;

// The converter names a pipeline by the ids that it gives to one test text, so a model may have another's
// name: SmolLM3's is smaug-bpe.
static const Pipeline pipelines[] = {
    {"llama-bpe", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"llama3", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"llama-v3", {LLAMA3_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"smaug-bpe", {LLAMA3_PATTERN}, .ignore_merges = true},
    {"dbrx", {LLAMA3_PATTERN}, .ignore_merges = false},
    {"qwen2", {QWEN_PATTERN}, .nfc = true},
    {"deepseek-r1-qwen", {QWEN_PATTERN}, .nfc = true},
    {"qwen35", {QWEN3_5_PATTERN}, .nfc = true},
    {"smollm", {"\\p{N}", GPT2_PATTERN}, .nfc = false},
    {"gpt-2", {GPT2_PATTERN}, .nfc = false},
    {"tekken", {TEKKEN_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"pixtral", {TEKKEN_PATTERN}, .ignore_merges = true, .adds_bos = true},
    {"gpt-4o", {O200K_PATTERN}, .ignore_merges = true},
    {"llama4", {O200K_PATTERN}, .ignore_merges = true},
    {"glm4", {LLAMA3_PATTERN}, .ignore_merges = true},
    {"glm5", {LLAMA3_PATTERN}, .ignore_merges = true},
    {"gemma4", .adds_bos = true, .of_characters = true, .is_gemma = true},
    {"deepseek-v3", {"\\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK_PATTERN}, .nfc = false},
};

// The tokenizer model llama has no such name.
static const Pipeline sentence_piece = {.adds_bos = true, .of_characters = true, .by_scores = true};
static const Pipeline gemma3 = {.adds_bos = true, .of_characters = true, .by_scores = true, .is_gemma = true};

static const Pipeline *find_pipeline(const cJSON *keys, Error *error) {
    static const char *const unsupported[] = {KEY("normalizer.lowercase"), KEY("normalizer.strip_accents"),
                                              KEY("remove_extra_whitespaces")};
    for (size_t i = 0; i < COUNT(unsupported); i++) {
        if (!json_bool(keys, unsupported[i], false)) continue;
        error_set(error, "%s is not supported", unsupported[i]);
        return NULL;
    }

    const char *model = gguf_shown(json_string(keys, KEY("model"), "(none)"));
    if (!strcmp(model, "llama"))
        return json_is(keys, "general.architecture", "gemma3") ? &gemma3 : &sentence_piece;
    bool is_gemma4 = !strcmp(model, "gemma4");
    if (!is_gemma4 && strcmp(model, "gpt2")) {
        error_set(error, "the tokenizer model %s is not supported. These are: gemma4, gpt2, llama", model);
        return NULL;
    }

    const char *name = is_gemma4 ? model : gguf_shown(json_string(keys, KEY("pre"), "(none)"));
    for (size_t i = 0; i < COUNT(pipelines); i++)
        if (!strcmp(name, pipelines[i].name)) return &pipelines[i];

    Text known = {0};
    for (size_t i = 0; i < COUNT(pipelines); i++)
        text_printf(&known, "%s%s", i ? ", " : "", pipelines[i].name);
    error_set(error, "the split pattern %s (" KEY("pre") ") is not supported. These are: %s", name,
              known.data);
    text_free(&known);
    return NULL;
}

bool gguf_check_tokenizer(const Gguf *g, Error *error) { return find_pipeline(g->keys, error) != NULL; }

// SentencePiece puts a space before a text. Older tokenizers do so again after each added token, and so does
// llama.cpp where no key says otherwise.
static void set_up_spaces(Vocabulary *v, const Pipeline *p, const cJSON *keys) {
    const char *scheme = json_string(keys, KEY("metaspace.prepend_scheme"), NULL);
    v->strip_space =
        json_bool(keys, KEY("add_space_prefix"), !p->is_gemma) && !(scheme && !strcmp(scheme, "never"));
    if (scheme) {
        v->pre.mark_spaces = true;
        if (v->strip_space) v->pre.prefix = !strcmp(scheme, "first") ? PREFIX_FIRST : PREFIX_ALWAYS;
    } else {
        v->normalizer.mark_spaces = true;
        v->normalizer.prepend = v->strip_space;
    }
}

static bool set_up_pipeline(Vocabulary *v, const Pipeline *p, const cJSON *keys, Error *error) {
    v->byte_level = !p->of_characters;
    v->ignore_merges = p->ignore_merges;
    if (json_bool(keys, KEY("normalizer.nfc"), p->nfc)) v->normalizer.form = NFC;
    if (!v->byte_level) set_up_spaces(v, p, keys);

    for (size_t i = 0; i < COUNT(p->splits) && p->splits[i]; i++)
        if (!vocabulary_add_split(v, p->splits[i], false, error)) return false;
    return true;
}

// ---- 2. Tokens --------------------------------------------------------------

enum { NORMAL = 1, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE };  // in tokenizer.ggml.token_type
enum { MAX_TOKEN_BYTES = 1024 };

static bool is_text(Slice text) {
    return text.length <= MAX_TOKEN_BYTES && utf8_valid_prefix(text.data, text.length) == text.length;
}

// The converter makes up a token for each spare row of the embedding table.
static bool is_filler(Slice spelling, int id, double type) {
    if (type == NORMAL) return !spelling.length;
    char filler[32];
    snprintf(filler, sizeof filler, "[PAD%d]", id);
    return type == UNUSED || !spelling.length || slice_is(spelling, filler);
}

static bool add_token(Vocabulary *v, int id, Slice spelling, double type, Error *error) {
    // People pad with a token such as "!". That must stay a character which a user can type.
    bool added = type == UNKNOWN || type == CONTROL || type == USER_DEFINED;
    bool is_letter = spelling.length == 1 && spelling.data[0] > ' ';
    if (!vocabulary_add_token(v, id, spelling, !added || is_letter, error)) return false;
    return !added || vocabulary_mark_added(v, id, type != USER_DEFINED && !is_letter, error);
}

static bool is_blank(Slice text) {
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] != ' ' && text.data[i] != '\n' && text.data[i] != '\t') return false;
    return true;
}

// Gemma 3's runs of white space are added tokens, and BPE's too. The converter respells them with true
// spaces.
static bool add_blank_token(Vocabulary *v, int id, Slice spelling, Error *error) {
    Text marked = {0};
    replace_all(&marked, spelling, ' ', METASPACE);
    bool ok = vocabulary_add_token(v, id, text_slice(&marked), true, error);
    text_free(&marked);
    return ok && vocabulary_mark_added(v, id, false, error);
}

// Whether a token of Gemma's is special in tokenizer.json, whatever its type here.
static bool is_gemma_marker(Slice spelling, double type) {
    // The converter takes these for plain tokens where tokenizer_config.json does not name them.
    static const char *const unmarked[] = {"<eos>", "<start_of_turn>", "<end_of_turn>"};
    for (size_t i = 0; i < COUNT(unmarked); i++)
        if (slice_is(spelling, unmarked[i])) return true;

    // And it leaves those of thoughts and calls, such as <|channel>, visible for llama.cpp's parser.
    return type == USER_DEFINED && has_prefix(spelling, "<") && memchr(spelling.data, '|', spelling.length);
}

static bool add_gemma_token(Vocabulary *v, int id, Slice spelling, double type, Error *error) {
    if (type == USER_DEFINED && is_blank(spelling)) return add_blank_token(v, id, spelling, error);
    return add_token(v, id, spelling, is_gemma_marker(spelling, type) ? CONTROL : type, error);
}

static bool read_tokens(Vocabulary *v, const Gguf *g, const Pipeline *p, Error *error) {
    GgufList tokens = gguf_strings(g, KEY("tokens"));
    GgufList types = gguf_numbers(g, KEY("token_type"));
    if (!tokens.count) return fail(error, "it has no " KEY("tokens"));
    if (types.count && types.count != tokens.count)
        return fail(error, "the tokens and their types differ in number");
    if (!vocabulary_reserve_tokens(v, tokens.count, error)) return false;

    for (int id = 0; tokens.count; id++) {
        Slice spelling = gguf_next_string(&tokens);
        double type = gguf_next_number(&types, NORMAL);
        if (is_filler(spelling, id, type)) continue;
        if (!is_text(spelling))
            return fail(error, "token %d is not UTF-8, or has over %d bytes", id, MAX_TOKEN_BYTES);

        bool ok = p->is_gemma ? add_gemma_token(v, id, spelling, type, error)
                              : add_token(v, id, spelling, type, error);
        if (!ok) return false;
    }
    return vocabulary_find_alphabet(v, !v->byte_level, false, error);
}

// ---- 3. Merges --------------------------------------------------------------

static bool is_only_added(const Vocabulary *v, Slice spelling) {
    int id = vocabulary_find(v, spelling);
    return id >= 0 && !v->tokens.items[id].in_model;
}

// A merge is "left right".
static bool read_merge(Vocabulary *v, Slice merge, Text *both, Error *error) {
    const char *space = is_text(merge) ? memchr(merge.data, ' ', merge.length) : NULL;
    if (!space) return fail(error, "merge %d is damaged", v->merged.count);
    Slice left = between(merge.data, space);
    Slice right = between(space + 1, merge.data + merge.length);

    text_truncate(both, 0);
    text_add(both, left.data, left.length);
    text_add(both, right.data, right.length);
    if (vocabulary_add_merge(v, text_slice(both), left.length, error)) return true;

    // An added token may once have been BPE's too. It is cut out of a text first, so its merges are not
    // missed.
    return is_only_added(v, left) || is_only_added(v, right) || is_only_added(v, text_slice(both));
}

static bool read_merges(Vocabulary *v, const Gguf *g, Error *error) {
    GgufList merges = gguf_strings(g, KEY("merges"));
    if (!merges.at) return fail(error, "it has no " KEY("merges"));
    if (!vocabulary_reserve_merges(v, merges.count, error)) return false;

    Text both = {0};
    bool ok = true;
    while (ok && merges.count) ok = read_merge(v, gguf_next_string(&merges), &both, error);
    text_free(&both);
    return ok;
}

// SentencePiece has no list. It joins the two neighbours that make the token with the highest score. So every
// way to cut a token into two others is a merge, and the scores give the ranks.
typedef struct {
    double score;
    int id, left;  // the token that is made, and its left part
} Cut;

typedef ARRAY(Cut) Cuts;

static int by_rank(const void *a, const void *b) {
    const Cut *x = a;
    const Cut *y = b;
    if (x->score != y->score) return x->score > y->score ? -1 : 1;
    return x->id != y->id ? x->id - y->id : x->left - y->left;
}

static bool can_merge(const Vocabulary *v, int id) {
    return id >= 0 && v->tokens.items[id].in_model && !v->tokens.items[id].fallback;
}

static void find_cuts(Cuts *cuts, const Vocabulary *v, int id, double score) {
    Slice spelling = vocabulary_spelling(v, id);
    const char *end = spelling.data + spelling.length;
    for (const char *middle = spelling.data + 1; middle < end; middle++) {
        int left = vocabulary_find(v, between(spelling.data, middle));
        if (can_merge(v, left) && can_merge(v, vocabulary_find(v, between(middle, end))))
            PUSH(cuts, (Cut){.score = isnan(score) ? 0 : score, .id = id, .left = left});
    }
}

static bool infer_merges(Vocabulary *v, const Gguf *g, Error *error) {
    Cuts cuts = {0};
    GgufList scores = gguf_numbers(g, KEY("scores"));
    for (int id = 0; id < v->tokens.count; id++) {
        double score = gguf_next_number(&scores, 0);
        if (!can_merge(v, id)) continue;

        // SentencePiece takes its added tokens before all others, the longest first. True scores are below 0.
        if (v->tokens.items[id].added) score = v->tokens.items[id].length;
        find_cuts(&cuts, v, id, score);
    }
    if (cuts.count) qsort(cuts.items, cuts.count, sizeof *cuts.items, by_rank);

    bool ok = vocabulary_reserve_merges(v, cuts.count, error);
    for (int i = 0; ok && i < cuts.count; i++) {
        size_t middle = vocabulary_spelling(v, cuts.items[i].left).length;
        ok = vocabulary_add_merge(v, vocabulary_spelling(v, cuts.items[i].id), middle, error);
    }
    free(cuts.items);
    return ok;
}

// ---- 4. The rest ------------------------------------------------------------

// The id that the file gives to a role such as "bos", or -1.
static int find_role(const Vocabulary *v, const cJSON *keys, const char *role) {
    char key[64];
    snprintf(key, sizeof key, KEY("%s_token_id"), role);

    // SentencePiece's are understood.
    bool is_sentence_piece = json_is(keys, KEY("model"), "llama");
    double usual = -1;
    if (is_sentence_piece && !strcmp(role, "bos")) usual = 1;
    if (is_sentence_piece && !strcmp(role, "eos")) usual = 2;

    double id = json_number(keys, key, usual);
    return id >= 0 && id < v->tokens.count ? (int)id : -1;
}

static bool read_vocabulary(Vocabulary *v, const Gguf *g, Error *error) {
    const Pipeline *p = find_pipeline(g->keys, error);
    if (!p || !set_up_pipeline(v, p, g->keys, error)) return false;
    if (!read_tokens(v, g, p, error)) return false;
    if (!(p->by_scores ? infer_merges(v, g, error) : read_merges(v, g, error))) return false;

    // The ids to put around a text.
    int bos = find_role(v, g->keys, "bos");
    int eos = find_role(v, g->keys, "eos");
    if (bos >= 0 && json_bool(g->keys, KEY("add_bos_token"), p->adds_bos)) PUSH(&v->before, bos);
    if (eos >= 0 && json_bool(g->keys, KEY("add_eos_token"), false)) PUSH(&v->after, eos);
    return true;
}

static cJSON *read_special_tokens(const Vocabulary *v, const cJSON *keys) {
    static const struct {
        const char *role, *name;  // in a GGUF, whose spelling this is, and in a template
    } roles[] = {{"bos", "bos_token"},       {"eos", "eos_token"},     {"unknown", "unk_token"},
                 {"seperator", "sep_token"}, {"padding", "pad_token"}, {"mask", "mask_token"}};

    cJSON *tokens = cJSON_CreateObject();
    for (size_t i = 0; i < COUNT(roles); i++) {
        int id = find_role(v, keys, roles[i].role);
        if (id >= 0) json_set(tokens, roles[i].name, json_from_bytes(vocabulary_spelling(v, id)));
    }
    return tokens;
}

static void read_eos_ids(Checkpoint *c, const cJSON *keys) {
    static const char *const roles[] = {"eos", "eot", "eom"};  // the end of a sequence, a turn, a message
    for (size_t i = 0; i < COUNT(roles); i++) {
        int id = find_role(&c->tokenizer->vocabulary, keys, roles[i]);
        if (id >= 0) PUSH(&c->eos_ids, id);
    }

    // The converter drops generation_config.json's list. Like llama.cpp, we know its usual members by sight.
    // clang-format off
    static const char *const usual[] = {
        "<|im_end|>", "<|endoftext|>",                             // Qwen
        "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>",             // Llama
        "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",   // Gemma
        "<|return|>", "<|call|>", "<|eot|>",                       // gpt-oss and Muse: not <|end|> or <|eom|>
        "<|user|>", "<|observation|>",                             // GLM ends its turn by beginning the next
    };
    // clang-format on
    for (size_t i = 0; i < COUNT(usual); i++) {
        int id = tokenizer_find(c->tokenizer, slice_of(usual[i]));
        if (id >= 0) PUSH(&c->eos_ids, id);
    }
}

static void read_templates(Checkpoint *c, const cJSON *keys) {
    const char *for_tools = json_string(keys, "tokenizer.chat_template.tool_use", "");
    const char *usual = json_string(keys, "tokenizer.chat_template", for_tools);
    if (MAX(strlen(usual), strlen(for_tools)) > MAX_TEMPLATE_BYTES) {
        error_set(&c->no_template, "the model's chat template has over %d bytes", MAX_TEMPLATE_BYTES);
        return;
    }
    json_bytes(&c->chat_template, usual);
    json_bytes(&c->tool_template, for_tools);
}

bool gguf_read_text(Checkpoint *c, Error *error) {
    const Gguf *g = c->gguf;
    c->tokenizer = allocate(1, sizeof *c->tokenizer);
    Vocabulary *v = &c->tokenizer->vocabulary;
    if (!read_vocabulary(v, g, error) || !tokenizer_build_indexes(c->tokenizer, error))
        return fail(error, "%s: %s", g->path.text, error->message);

    c->special_tokens = read_special_tokens(v, g->keys);
    read_eos_ids(c, g->keys);
    read_templates(c, g->keys);
    return true;
}
