/* rope.c: the frequencies of rotary position embedding (RoPE), from a config's settings.
 *
 * Pair i of a head turns by theta^(-2 i / rotated) radians for each position. The first pairs turn fast, and
 * tell neighbours apart. The last hardly turn over the whole context.
 *
 * A model is stretched to `factor` times the context of its training by slowing its pairs, so that none meets
 * an angle that it has not seen. "linear" slows them all. "llama3" and "yarn" leave the fast ones alone,
 * since those have been all the way round, and blend those in between.
 *
 * "proportional" stops the slow pairs altogether, and leaves the others as if the whole head turned. */
#include "load/config.h"

typedef struct {
    const cJSON *json;  // rope_scaling or rope_parameters
    const char *kind;
    int rotated;
    int turning;  // the pairs that have a frequency
    double theta, factor;
    double trained;         // the context in training
    const cJSON *divisors;  // one for each pair, where a GGUF has worked them out; or NULL
} Stretch;

static double clamp_unit(double x) {
    if (x < 0) return 0;
    return x > 1 ? 1 : x;
}

// The pair that makes so many turns over the context in training.
static double pair_with_turns(const Stretch *s, double turns) {
    return s->rotated * log(s->trained / (2 * M_PI * turns)) / (2 * log(s->theta));
}

// How much of its speed pair i keeps: from 0, slowed by the whole factor, to 1, left alone.
static double share_kept(const Stretch *s, int i) {
    if (!strcmp(s->kind, "linear") || !strcmp(s->kind, "proportional")) return 0;

    if (!strcmp(s->kind, "llama3")) {
        double turns = s->trained * pow(s->theta, -2.0 * i / s->rotated) / (2 * M_PI);
        double low = json_number(s->json, "low_freq_factor", 1);
        double high = json_number(s->json, "high_freq_factor", 4);
        return clamp_unit((turns - low) / (high - low));
    }

    if (!strcmp(s->kind, "yarn")) {
        double low = pair_with_turns(s, json_number(s->json, "beta_fast", 32));
        double high = pair_with_turns(s, json_number(s->json, "beta_slow", 1));
        if (json_bool(s->json, "truncate", true)) {
            low = floor(low);
            high = ceil(high);
        }
        low = fmax(low, 0);
        high = fmin(high, s->rotated - 1);
        return 1 - clamp_unit((i - low) / (high == low ? 0.001 : high - low));
    }
    return 1;
}

// YaRN also sharpens attention, which a longer context would spread thin.
static double yarn_gain(const Stretch *s) {
    double growth = 0.1 * log(fmax(s->factor, 1));
    double some = json_number(s->json, "mscale", 0);
    double all = json_number(s->json, "mscale_all_dim", 0);
    double gain = some && all ? (some * growth + 1) / (all * growth + 1) : growth + 1;
    return json_number(s->json, "attention_factor", gain);
}

// Versions of transformers have kept these numbers in three places.
static double rope_number(const cJSON *settings, const cJSON *scaling, const char *key, double otherwise) {
    double number = json_number(json_get(settings, "rope_parameters"), key, otherwise);
    number = json_number(settings, key, number);
    return json_number(scaling, key, number);
}

// False if the settings make no sense.
static bool find_frequencies(Rope *rope, const Stretch *s) {
    if (s->rotated < 2 || s->rotated % 2 || !(s->theta > 1) || !(s->factor > 0)) return false;
    rope->rotated = s->rotated;
    rope->gain = !strcmp(s->kind, "yarn") ? (float)yarn_gain(s) : 1;

    for (int i = 0; i < s->turning; i++) {
        float frequency =
            1 / powf((float)s->theta, (float)(2 * i) / (float)s->rotated);  // rounded as in training
        double kept = share_kept(s, i);
        rope->frequencies[i] = (float)(frequency * (kept + (1 - kept) / s->factor));
        if (s->divisors)
            rope->frequencies[i] /= (float)cJSON_GetNumberValue(cJSON_GetArrayItem(s->divisors, i));
        if (!isfinite(rope->frequencies[i])) return false;
    }
    return isfinite(rope->gain);
}

static const cJSON *find_scaling(const cJSON *settings) {
    const cJSON *json = json_get(settings, "rope_scaling");
    return json && json->child ? json : json_get(settings, "rope_parameters");
}

double rope_theta(const cJSON *settings) {
    return rope_number(settings, find_scaling(settings), "rope_theta", 10000);
}

// The numbers beside the table, which only some families use.
static bool find_gains(RopeSettings *out, const Stretch *s) {
    double all = strcmp(s->kind, "default") ? json_number(s->json, "mscale_all_dim", 0) : 0;
    out->latent_gain = (float)pow(0.1 * all * log(fmax(s->factor, 1)) + 1, 2);
    out->growth = (float)json_number(s->json, "llama_4_scaling_beta", 0);
    out->growth_period = (int)fmin(fmax(s->trained, 1), INT32_MAX);
    return isfinite(out->latent_gain) && isfinite(out->growth);
}

static bool read_table(RopeSettings *out, const cJSON *settings, RopeUse use, Error *error) {
    const cJSON *json = find_scaling(settings);
    if (json_get(json, "full_attention"))
        return fail(error, "RoPE settings for each type of layer are not supported in this family");

    // The context in training alone is taken from the top level first.
    static const char original[] = "original_max_position_embeddings";
    double share = clamp_unit(rope_number(settings, json, "partial_rotary_factor", 1));
    Stretch s = {
        .json = json,
        .kind = json_string(json, "rope_type", json_string(json, "type", "default")),
        .rotated = use.partial ? (int)(use.head_size * share) : use.head_size,
        .theta = rope_theta(settings),
        .divisors = json_get(settings, "rope_divisors"),
        .trained = json_number(settings, original, rope_number(settings, json, original, out->context)),
    };
    s.factor = json_number(json, "factor", out->context / s.trained);
    bool is_proportional = !strcmp(s.kind, "proportional") && !use.partial;
    s.turning = is_proportional ? (int)(share * s.rotated / 2) : s.rotated / 2;

    // transformers too runs a model unscaled if its factor has no type.
    if (!strcmp(s.kind, "default")) out->has_idle_factor = json_number(json, "factor", 1) != 1;

    // "dynamic" stretches only past max_position_embeddings, which is where ponder's context ends.
    if (!strcmp(s.kind, "dynamic")) s.kind = "default";

    // With these two kinds, max_position_embeddings may still be the context from before the stretch.
    bool lengthens = !strcmp(s.kind, "yarn") || !strcmp(s.kind, "linear");
    if (!lengthens && !is_proportional && strcmp(s.kind, "llama3") && strcmp(s.kind, "default"))
        return fail(error,
                    "RoPE scaling of the type %s is not supported. These are: dynamic, linear, llama3, "
                    "proportional, yarn",
                    s.kind);
    if (!find_frequencies(&out->rope, &s) || !find_gains(out, &s))
        return fail(error, "the RoPE settings are out of range");
    if (lengthens && !use.by_kind)
        out->context = (int)fmin(fmax(out->context, s.trained * s.factor), 1 << 24);
    return true;
}

// One kind of layer's settings, in the form that other families have theirs. Delete it.
static cJSON *settings_of_kind(const cJSON *settings, bool sliding) {
    cJSON *own = cJSON_CreateObject();
    cJSON *parameters = cJSON_AddObjectToObject(own, "rope_parameters");
    json_copy(parameters, "rope_theta", settings, sliding ? "rope_local_base_freq" : "rope_theta");

    const cJSON *listed =
        json_get(json_get(settings, "rope_parameters"), sliding ? "sliding_attention" : "full_attention");
    if (cJSON_IsObject(listed)) json_merge(parameters, listed);

    // Older configs stretch only the full layers.
    const cJSON *scaling = json_get(settings, "rope_scaling");
    if (!sliding && cJSON_IsObject(scaling)) json_merge(parameters, scaling);
    if (!sliding) json_copy(own, "rope_divisors", settings, "rope_divisors");
    return own;
}

bool rope_read(RopeSettings *out, const cJSON *settings, RopeUse use, Error *error) {
    if (!use.by_kind) return read_table(out, settings, use, error);

    const cJSON *flat = json_get(settings, "rope_parameters");
    bool has_numbers = json_get(flat, "rope_theta") || json_get(flat, "factor");
    if (has_numbers || strcmp(json_string(flat, "rope_type", "default"), "default"))
        return fail(error,
                    "rope_parameters must be given apart, for full_attention and for sliding_attention");

    cJSON *own = settings_of_kind(settings, use.sliding);
    bool ok = read_table(out, own, use, error);
    cJSON_Delete(own);
    return ok;
}
