/* arguments.c: the arguments of one tool call, built up as strict JSON in which each value has its type.
 *
 * A value has the type that the tool's schema gives it, or is left out:
 *
 *   written     as a string    as an integer    as an array
 *   1234        "1234"         1234             left out
 *   "12"        "12"           12               left out       in JSON; in raw text the quotes are characters
 *   ['sea']     "['sea']"      left out         ["sea"]
 *
 * Most values show by their first byte that they have the right type. Those flow into the JSON as they come.
 *
 *   1. Types
 *   2. Members    one for each key
 *   3. From JSON   and from Gemma's spelling of it
 *   4. From raw text
 *   5. Doubts */
#include "arguments.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

// ---- 1. Types ---------------------------------------------------------------

static JsonTypes type_of(const cJSON *value) {
    if (cJSON_IsNumber(value)) {
        bool is_whole = value->valuedouble == floor(value->valuedouble);
        return is_whole ? JSON_INTEGERS | JSON_FRACTIONS : JSON_FRACTIONS;
    }
    if (cJSON_IsString(value)) return JSON_STRINGS;
    if (cJSON_IsArray(value)) return JSON_ARRAYS;
    if (cJSON_IsObject(value)) return JSON_OBJECTS;
    return cJSON_IsBool(value) ? JSON_BOOLEANS : JSON_NULLS;
}

// The type of a value that begins with this byte, or 0 if that does not tell.
static JsonTypes type_begun_by(char byte) {
    if (byte == '"' || byte == '\'') return JSON_STRINGS;
    if (byte == '[') return JSON_ARRAYS;
    return byte == '{' ? JSON_OBJECTS : 0;
}

static Slice trimmed(Slice text) {
    while (text.length && isspace((uint8_t)text.data[text.length - 1])) text.length--;
    while (text.length && isspace((uint8_t)text.data[0])) text = (Slice){text.data + 1, text.length - 1};
    return text;
}

// Appends bytes as the inside of a JSON string. They may end inside a character, so only ASCII is looked at.
static void put_escaped(Text *out, Slice bytes) {
    for (size_t i = 0; i < bytes.length; i++) {
        if (isascii(bytes.data[i])) {
            json_escape(out, (Slice){bytes.data + i, 1});
        } else {
            text_put_char(out, bytes.data[i]);
        }
    }
}

static void put_string(Text *out, Slice bytes) {
    text_put_char(out, '"');
    put_escaped(out, bytes);
    text_put_char(out, '"');
}

typedef enum { FITS, IS_EMPTY, MISFITS } Fit;  // blank text, or a null that is not allowed, says "no value"

// Appends the value that the text spells, if it has one of the types. A string is opened to look for one.
static Fit put_literal(Text *out, Slice text, JsonTypes types) {
    text = trimmed(text);
    Text json = {0};
    cJSON *value = literal_translate(&json, text) ? json_parse(json.data, json.length, &(Error){0}) : NULL;

    Fit fit = cJSON_IsNull(value) || !text.length ? IS_EMPTY : MISFITS;
    if (value && (type_of(value) & types)) {
        text_add(out, json.data, json.length);
        fit = FITS;
    } else if (value && cJSON_IsString(value)) {
        Slice inside = trimmed(slice_of(value->valuestring));
        if (type_begun_by(inside.data[0]) != JSON_STRINGS) fit = put_literal(out, inside, types);
    }
    cJSON_Delete(value);
    text_free(&json);
    return fit;
}

// A value that was written in JSON has said what it is. That holds, unless the schema says otherwise.
static Fit put_json_value(Text *out, Slice json, JsonTypes types) {
    Fit fit = put_literal(out, json, types);
    if (fit != MISFITS || !(types & JSON_STRINGS)) return fit;
    put_string(out, json);
    return FITS;
}

// Raw text has no quotes to say whether 12 or null is a string. Where it may be one, it is anything else only
// if it plainly looks so.
static Fit put_raw_value(Text *out, Slice raw, JsonTypes types, bool is_exact) {
    if (!(types & JSON_STRINGS)) return put_literal(out, raw, types);

    // Strict JSON. Under a schema that says nothing, a grammar writes strings so too.
    cJSON *value = json_parse(raw.data, raw.length, &(Error){0});
    bool is_json = value && (types == JSON_ANY || (type_of(value) & types & ~JSON_STRINGS));
    cJSON_Delete(value);
    if (is_json) {
        text_add(out, raw.data, raw.length);
        return FITS;
    }

    // Python's words, as templates print them; and its lists and dicts, where the schema names those.
    bool is_word = slice_is(raw, "True") || slice_is(raw, "False") || slice_is(raw, "None");
    bool has_brackets = types != JSON_ANY && (type_begun_by(trimmed(raw).data[0]) & ~JSON_STRINGS);
    if (!is_exact && (is_word || has_brackets) && put_literal(out, raw, types) == FITS) return FITS;

    put_string(out, raw);
    return FITS;
}

// ---- 2. Members -------------------------------------------------------------

static int number_key(Arguments *a, Slice key) {
    bool is_new;
    int number = numbering_add(&a->keys, key.data, key.length, &is_new);
    if (is_new) PUSH(&a->parameters, (Parameter){0});
    return number;
}

void arguments_start(Arguments *a, const cJSON *schema, bool is_exact) {
    arguments_free(a);
    *a = (Arguments){.schema = schema, .is_exact = is_exact, .declared = schema_parameter_names(schema)};
    for (int i = 0; i < a->declared.count; i++) number_key(a, slice_of(a->declared.items[i]));
    text_put_char(&a->json, '{');
}

void arguments_free(Arguments *a) {
    Text *texts[] = {&a->json, &a->left_out, &a->name, &a->lead, &a->value, &a->bare_key, &a->respelt};
    for (size_t i = 0; i < COUNT(texts); i++) text_free(texts[i]);
    numbering_free(&a->keys);
    free(a->declared.items);
    free(a->parameters.items);
}

// A key that the schema forbids has no type to keep to. The tool may judge it.
static JsonTypes types_of(const Arguments *a, const char *name) {
    JsonTypes types = schema_parameter_types(a->schema, name);
    return types ? types : JSON_ANY;
}

static void begin_member(Arguments *a, Slice key) {
    a->name.length = 0;
    text_add(&a->name, key.data, key.length);
    a->key = number_key(a, key);
    a->types = types_of(a, a->name.data);
    a->value.length = 0;
}

static Parameter *current(const Arguments *a) { return &a->parameters.items[a->key]; }

static void put_lead(Arguments *a) {
    if (a->has_members) text_put_char(&a->json, ',');
    a->has_members = true;
    text_add(&a->json, a->lead.data, a->lead.length);
    current(a)->start = a->json.length;
}

// The value flows if that is `safe`, and it need not be compared with an earlier one.
static void choose_flow(Arguments *a, bool safe) {
    a->flows = safe && !current(a)->is_given;
    if (a->flows) put_lead(a);
}

// A key may come twice only with the same value.
static bool repeats_value(const Arguments *a, Slice json) {
    const Parameter *p = current(a);
    return p->end - p->start == json.length && !memcmp(a->json.data + p->start, json.data, json.length);
}

static bool end_member(Arguments *a, bool is_raw) {
    Text typed = {0};
    Slice value = text_slice(&a->value);
    Fit fit = FITS;
    if (!a->flows)
        fit = is_raw ? put_raw_value(&typed, value, a->types, a->is_exact)
                     : put_json_value(&typed, value, a->types);

    Parameter *p = current(a);
    bool is_sound = !p->is_given || (fit != MISFITS && repeats_value(a, text_slice(&typed)));
    if (!p->is_given) {
        if (fit == FITS && !a->flows) put_lead(a);
        text_add(&a->json, typed.data, typed.length);
        if (fit == FITS) p->end = a->json.length;
        p->is_given = true;
    }

    // What is left out is not lost.
    if (fit == MISFITS) {
        text_printf(&a->left_out, "%s: ", a->name.data);
        text_add(&a->left_out, value.data, value.length);
        text_put_char(&a->left_out, '\n');
    }
    text_free(&typed);
    a->flows = false;
    a->value.length = 0;
    return is_sound;
}

// ---- 3. From JSON -----------------------------------------------------------
// The white space stays as it was written. Between two values it gathers in `value`, with the punctuation.

// What has gathered is `{"key": ` or ` , "key": `. The brace or comma is ours to write.
static void begin_json_member(Arguments *a, char first_byte) {
    size_t space = strcspn(a->value.data, "{,");
    if (a->has_members) text_add(&a->json, a->value.data, space);
    a->lead.length = 0;
    text_put(&a->lead, a->value.data + space + 1);

    char *key = literal_key(&a->lead);
    begin_member(a, slice_of(key));
    free(key);
    choose_flow(a, type_begun_by(first_byte) & a->types);
}

LiteralEvent arguments_read_json(Arguments *a, Slice *bytes) {
    while (bytes->length) {
        LiteralEvent event = literal_next(a->flows ? &a->json : &a->value, &a->literal, bytes);
        int depth = a->literal.depth;
        if (event == LITERAL_WRONG) return event;

        // The object itself.
        if (event == LITERAL_BEGINS && depth == 0 && bytes->data[0] != '{') return LITERAL_WRONG;
        if (event == LITERAL_ENDS && depth == 0) {
            text_add(&a->json, a->value.data, strspn(a->value.data, " \t\r\n"));
            return event;
        }

        // Its members.
        if (event == LITERAL_BEGINS && depth == 1) begin_json_member(a, bytes->data[0]);
        if (event == LITERAL_ENDS && depth == 1 && !end_member(a, false)) return LITERAL_WRONG;
    }
    return LITERAL_GOES_ON;
}

// Gemma's spelling differs only in its keys and strings. So those are spelt anew, and read as JSON:
//
//   {city:<|"|>a "b"<|"|>,n:[2]}   ->   {"city":"a \"b\"","n":[2]}
LiteralEvent arguments_read_marked(Arguments *a, Slice bytes, bool is_quote) {
    Text *json = &a->respelt;
    text_truncate(json, 0);
    bool begins_key = a->literal.place == BEFORE_KEY && !strchr(" \t\r\n}\"'", bytes.data[0]);

    if (is_quote) {
        if (a->bare_key.length) return LITERAL_WRONG;
        a->in_raw_string = !a->in_raw_string;
        text_put_char(json, '"');
    } else if (a->in_raw_string) {
        put_escaped(json, bytes);
    } else if (a->bare_key.length && slice_is(bytes, ":")) {
        put_string(json, trimmed(text_slice(&a->bare_key)));
        text_put_char(json, ':');
        text_truncate(&a->bare_key, 0);
    } else {
        text_add(a->bare_key.length || begins_key ? &a->bare_key : json, bytes.data, bytes.length);
    }

    Slice respelt = text_slice(json);
    return arguments_read_json(a, &respelt);
}

// ---- 4. From raw text -------------------------------------------------------

void arguments_begin_raw(Arguments *a, Slice key, bool is_string) {
    begin_member(a, key);
    if (is_string && a->types & JSON_STRINGS) a->types = JSON_STRINGS;
    a->lead.length = 0;
    put_string(&a->lead, key);
    text_put_char(&a->lead, ':');

    choose_flow(a, a->types == JSON_STRINGS);
    if (a->flows) text_put_char(&a->json, '"');
}

void arguments_add_raw(Arguments *a, Slice bytes) {
    if (a->flows) {
        put_escaped(&a->json, bytes);
    } else {
        text_add(&a->value, bytes.data, bytes.length);
    }
}

bool arguments_end_raw(Arguments *a) {
    if (a->flows) text_put_char(&a->json, '"');
    return end_member(a, true);
}

// ---- 5. Doubts --------------------------------------------------------------

enum { MAX_WEIGHED = 64 };  // parameters whose types are looked up for one doubt

bool arguments_lack(Arguments *a, Slice key) {
    int number = number_key(a, key);
    bool is_declared = number < a->declared.count || !a->declared.count;
    return is_declared && !a->parameters.items[number].is_given;
}

// The text may hold what is left of a key, or be just the value.
bool arguments_may_lack(Arguments *a, Slice raw) {
    bool may_lack = !a->declared.count || a->declared.count > MAX_WEIGHED;
    for (int i = 0; i < a->declared.count && !may_lack; i++) {
        const char *name = a->declared.items[i];
        if (a->parameters.items[i].is_given) continue;

        Text typed = {0};
        may_lack = memmem(raw.data, raw.length, name, strlen(name)) ||
                   put_raw_value(&typed, raw, types_of(a, name), false) != MISFITS;
        text_free(&typed);
    }
    return may_lack;
}

bool arguments_end_in_others(Arguments *a) {
    if (!a->declared.count) return false;
    const Parameter *last = current(a);
    cJSON *value = json_parse(a->json.data + last->start, last->end - last->start, &(Error){0});

    bool holds_one = false;
    for (const cJSON *member = cJSON_IsObject(value) ? value->child : NULL; member; member = member->next)
        if (arguments_lack(a, slice_of(member->string))) holds_one = true;
    cJSON_Delete(value);
    return holds_one;
}
