/* json.c: a strict layer around cJSON.
 *
 *   1. Parsing   one pass checks and mends the text, cJSON builds the tree, numbers get their spelling
 *   2. Reading   members by exact name
 *   3. Writing   Python's layout */
#include "json.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// ---- 1. Parsing -------------------------------------------------------------

typedef struct {
    int index;  // among the document's numbers
    Slice text;
} Spelling;

typedef struct {
    const char *start, *at, *end;
    const char *copied;  // `mended` holds the text up to here; it stays empty if nothing needs mending
    Text mended;
    ARRAY(Spelling) spellings;  // of the numbers that a double does not describe: floats and long integers
    int n_numbers, n_spelt;
} Scan;

static void mend(Scan *s, size_t length, const char *replacement) {
    text_add(&s->mended, s->copied, s->at - s->copied);
    text_put(&s->mended, replacement);
    s->copied = s->at += length;
}

// The code of the \uXXXX at `at`, or -1.
static int escaped_code(const char *at, const char *end) {
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
    char hex[5] = {at[2], at[3], at[4], at[5], 0};
    return strspn(hex, "0123456789abcdefABCDEF") == 4 ? (int)strtol(hex, NULL, 16) : -1;
}

// The scan_ functions step over one thing, and return what is wrong with it or NULL.
static const char *scan_escape(Scan *s) {
    int code = escaped_code(s->at, s->end);
    if (code < 0) {
        if (s->end - s->at < 2 || !s->at[1] || !strchr("\"\\/bfnrt", s->at[1])) return "a bad escape";
        s->at += 2;
    } else if (code == 0) {
        mend(s, 6, "\xc0\x80");
    } else if (code >> 10 == 0xd800 >> 10 && escaped_code(s->at + 6, s->end) >> 10 == 0xdc00 >> 10) {
        s->at += 12;
    } else if (code >> 11 == 0xd800 >> 11) {
        mend(s, 6, "\xef\xbf\xbd");
    } else {
        s->at += 6;
    }
    return NULL;
}

static const char *scan_string(Scan *s) {
    for (s->at++; s->at < s->end && *s->at != '"';) {
        uint8_t byte = *s->at;
        if (byte < 0x20) return "a control character in a string";
        if (byte == '\\') {
            const char *fault = scan_escape(s);
            if (fault) return fault;
            continue;
        }
        int length = byte < 0x80 ? 1 : utf8_length(s->at, s->end - s->at);
        if (!length) return "invalid UTF-8";
        s->at += length;
    }
    if (s->at == s->end) return "an unfinished string";
    s->at++;
    return NULL;
}

static bool skip_one_of(Scan *s, const char *set) {
    bool found = s->at < s->end && *s->at && strchr(set, *s->at);
    s->at += found;
    return found;
}

static bool skip_digits(Scan *s) {
    const char *first = s->at;
    while (s->at < s->end && isdigit((uint8_t)*s->at)) s->at++;
    return s->at > first;
}

static const char *scan_number(Scan *s) {
    const char *first = s->at;
    skip_one_of(s, "-");
    if (skip_one_of(s, "0") ? skip_digits(s) : !skip_digits(s)) return "a bad number";
    const char *integer_end = s->at;
    if (skip_one_of(s, ".") && !skip_digits(s)) return "a bad number";
    if (skip_one_of(s, "eE")) {
        skip_one_of(s, "+-");
        if (!skip_digits(s)) return "a bad number";
    }
    if (skip_one_of(s, ".eE+-")) return "a bad number";
    if (s->at - first > 63) return "a number of more than 63 characters";
    if (s->at > integer_end || s->at - first > 15)
        PUSH(&s->spellings, (Spelling){s->n_numbers, {first, s->at - first}});
    s->n_numbers++;
    return NULL;
}

static const char *scan_document(Scan *s) {
    const char *fault = NULL;
    for (int depth = 0, values = 0; !fault && s->at < s->end;) {
        uint8_t c = *s->at;
        if (c == '"') {
            fault = scan_string(s);
        } else if (c == '-' || isdigit(c)) {
            fault = scan_number(s);
        } else {
            if (c > '~' || (c < ' ' && c != '\n' && c != '\r' && c != '\t')) return "an unexpected character";
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
            if (depth > JSON_MAX_DEPTH) return "more than 128 levels of nesting";
            values += c == ',' || c == '[' || c == '{';  // each takes 80 bytes in the tree
            if (values > JSON_MAX_VALUES) return "more than 4 million values";
            s->at++;
        }
    }
    return fault;
}

// A walk meets the numbers in the order of the text. Each keeps its spelling in the unused valuestring.
static void attach_spellings(Scan *s, cJSON *value) {
    for (; value && s->n_spelt < s->spellings.count; value = value->next) {
        attach_spellings(s, value->child);
        if (!cJSON_IsNumber(value) || s->spellings.items[s->n_spelt].index != s->n_numbers++) continue;
        Slice spelling = s->spellings.items[s->n_spelt++].text;
        value->valuestring = memcpy(allocate(spelling.length + 1, 1), spelling.data, spelling.length);
    }
}

static cJSON *build_tree(Scan *s, Error *error) {
    if (s->mended.length) text_add(&s->mended, s->copied, s->end - s->copied);
    Slice text = s->mended.length ? text_slice(&s->mended) : (Slice){s->start, s->end - s->start};
    const char *stop = text.data, *end = text.data + text.length;
    cJSON *root = cJSON_ParseWithLengthOpts(text.data, text.length, &stop, false);
    while (root && stop < end && isspace((uint8_t)*stop)) stop++;
    if (!root || stop < end) {
        error_set(error, "invalid JSON: %s near byte %td", root ? "trailing text" : "a syntax error",
                  stop - text.data);
        cJSON_Delete(root);
        return NULL;
    }
    s->n_numbers = 0;
    attach_spellings(s, root);
    return root;
}

cJSON *json_parse(const char *text, size_t length, Error *error) {
    size_t mark = length >= 3 && !memcmp(text, "\xef\xbb\xbf", 3) ? 3 : 0;
    Scan s = {.start = text + mark, .at = text + mark, .copied = text + mark, .end = text + length};
    const char *fault = length == mark ? "no text" : scan_document(&s);
    if (fault) error_set(error, "invalid JSON: %s at byte %td", fault, s.at - text);
    cJSON *root = fault ? NULL : build_tree(&s, error);
    text_free(&s.mended);
    free(s.spellings.items);
    return root;
}

cJSON *json_load(const char *path, Error *error) {
    Text text = {0};
    bool read = file_read(&text, path, JSON_MAX_FILE, error);
    cJSON *root = read ? json_parse(text.data, text.length, error) : NULL;
    text_free(&text);
    if (cJSON_IsObject(root)) return root;
    if (read) error_set(error, "%s: %s", path, root ? "expected a JSON object" : error->message);
    cJSON_Delete(root);
    return NULL;
}

// ---- 2. Reading -------------------------------------------------------------

cJSON *json_get(const cJSON *object, const char *name) {
    cJSON *found = NULL;
    for (cJSON *member = cJSON_IsObject(object) ? object->child : NULL; member; member = member->next)
        if (!strcmp(member->string, name)) found = member;
    return cJSON_IsNull(found) ? NULL : found;
}

const char *json_string(const cJSON *object, const char *name, const char *otherwise) {
    const cJSON *value = json_get(object, name);
    return value && cJSON_IsString(value) ? value->valuestring : otherwise;
}

double json_number(const cJSON *object, const char *name, double otherwise) {
    const cJSON *value = json_get(object, name);
    return value && cJSON_IsNumber(value) ? value->valuedouble : otherwise;
}

bool json_bool(const cJSON *object, const char *name, bool otherwise) {
    const cJSON *value = json_get(object, name);
    return cJSON_IsBool(value) ? cJSON_IsTrue(value) : otherwise;
}

bool json_is(const cJSON *object, const char *name, const char *string) {
    return !strcmp(json_string(object, name, ""), string);
}

void json_set(cJSON *object, const char *name, cJSON *value) {
    for (cJSON *member = object->child, *next; member; member = next) {
        next = member->next;
        if (!strcmp(member->string, name)) cJSON_Delete(cJSON_DetachItemViaPointer(object, member));
    }
    cJSON_AddItemToObject(object, name, value);
}

void json_copy(cJSON *to, const char *new_name, const cJSON *from, const char *name) {
    if (json_get(from, name)) json_set(to, new_name, cJSON_Duplicate(json_get(from, name), true));
}

cJSON *json_add_object(cJSON *list) {
    cJSON *object = cJSON_CreateObject();
    cJSON_AddItemToArray(list, object);
    return object;
}

void json_merge(cJSON *into, const cJSON *from) {
    for (const cJSON *member = from->child; member; member = member->next) {
        cJSON *old = json_get(into, member->string);
        if (cJSON_IsObject(old) && cJSON_IsObject(member)) {
            json_merge(old, member);
        } else {
            json_set(into, member->string, cJSON_Duplicate(member, true));
        }
    }
}

bool json_is_float(const cJSON *number) {
    if (number->valuestring) return strpbrk(number->valuestring, ".eE") != NULL;
    return number->valuedouble != floor(number->valuedouble) || fabs(number->valuedouble) > 0x1p53;
}

bool json_integer(int64_t *out, const cJSON *number) {
    if (!number || !cJSON_IsNumber(number)) return false;
    if (number->valuestring && !json_is_float(number)) {
        errno = 0;
        *out = strtoll(number->valuestring, NULL, 10);
        return errno == 0;
    }
    if (number->valuedouble != floor(number->valuedouble) || fabs(number->valuedouble) > 0x1p53) return false;
    *out = (int64_t)number->valuedouble;
    return true;
}

void json_bytes(Text *out, const char *string) {
    for (const char *nul; (nul = strstr(string, "\xc0\x80")); string = nul + 2) {
        text_add(out, string, nul - string);
        text_put_char(out, 0);
    }
    text_put(out, string);
}

cJSON *json_from_bytes(Slice bytes) {
    Text text = {0};
    for (size_t i = 0; i < bytes.length; i++)
        text_add(&text, bytes.data[i] ? bytes.data + i : "\xc0\x80", bytes.data[i] ? 1 : 2);
    cJSON *string = cJSON_CreateString(text_slice(&text).data);
    text_free(&text);
    return string;
}

// ---- 3. Writing -------------------------------------------------------------

static void escape_code(Text *out, uint32_t code) {
    static const char plain[] = "\"\\\b\f\n\r\t", spelt[] = "\"\\bfnrt";
    const char *known = code && code < 0x80 ? strchr(plain, (int)code) : NULL;
    if (known) {
        text_add(out, (char[]){'\\', spelt[known - plain]}, 2);
    } else if (code < 0x10000) {
        text_printf(out, "\\u%04x", code);
    } else {
        text_printf(out, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    }
}

static uint32_t decode_utf8(const char *bytes, int length) {
    uint32_t code = (uint8_t)bytes[0] & (length == 1 ? 0x7f : 0x7f >> length);
    for (int i = 1; i < length; i++) code = code << 6 | (bytes[i] & 0x3f);
    return code;
}

// A tree's strings were checked when parsed. Their odd bytes are there on purpose, and pass through.
static void escape(Text *out, Slice bytes, bool ascii, bool from_tree) {
    const char *at = bytes.data, *end = at + bytes.length, *run = at;
    while (at < end) {
        uint8_t c = *at;
        int length = c < 0x80 ? 1 : utf8_length(at, end - at);
        bool nul = from_tree && c == 0xc0 && end - at > 1;
        bool plain = length ? c >= ' ' && c != '"' && c != '\\' && !(ascii && c > '~') : from_tree && !nul;
        if (!plain) {
            text_add(out, run, at - run);
            escape_code(out, length ? decode_utf8(at, length) : nul ? 0 : 0xfffd);
        }
        at += nul ? 2 : MAX(length, 1);
        if (!plain) run = at;
    }
    text_add(out, run, at - run);
}

void json_escape(Text *out, Slice bytes) { escape(out, bytes, false, false); }

static void quote(Text *out, Slice bytes, bool ascii, bool from_tree) {
    text_put_char(out, '"');
    escape(out, bytes, ascii, from_tree);
    text_put_char(out, '"');
}

void json_quote(Text *out, Slice bytes) { quote(out, bytes, false, false); }

void json_write_float(Text *out, double number) {
    if (!isfinite(number)) {
        text_put(out, isnan(number) ? "NaN" : number < 0 ? "-Infinity" : "Infinity");
        return;
    }
    size_t start = out->length;
    int decimals = -1;
    do {
        text_truncate(out, start);
        text_printf(out, "%.*e", ++decimals, number);
    } while (strtod(out->data + start, NULL) != number);
    int exponent = (int)strtol(strchr(out->data + start, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) return;
    text_truncate(out, start);
    text_printf(out, "%.*f", MAX(decimals - exponent, 1), number);
}

static int by_name(const void *a, const void *b) {
    return strcmp((*(cJSON *const *)a)->string, (*(cJSON *const *)b)->string);
}

static void new_line(Text *out, const JsonStyle *style, int depth) {
    if (!style->indent) return;
    text_put_char(out, '\n');
    while (depth--) text_put(out, style->indent);
}

static void write_value(Text *out, const cJSON *value, const JsonStyle *style, int depth);

static void write_container(Text *out, const cJSON *container, const JsonStyle *style, int depth) {
    bool object = cJSON_IsObject(container);
    ARRAY(cJSON *) members = {0};
    for (cJSON *member = container->child; member; member = member->next) PUSH(&members, member);
    if (object && style->sort_keys && members.count)
        qsort(members.items, members.count, sizeof(cJSON *), by_name);
    text_put_char(out, object ? '{' : '[');
    for (int i = 0; i < members.count; i++) {
        if (i) text_put(out, style->comma);
        new_line(out, style, depth + 1);
        if (object) {
            quote(out, slice_of(members.items[i]->string), style->ascii, true);
            text_put(out, style->colon);
        }
        write_value(out, members.items[i], style, depth + 1);
    }
    if (members.count) new_line(out, style, depth);
    text_put_char(out, object ? '}' : ']');
    free(members.items);
}

static void write_value(Text *out, const cJSON *value, const JsonStyle *style, int depth) {
    if (cJSON_IsObject(value) || cJSON_IsArray(value)) {
        write_container(out, value, style, depth);
    } else if (cJSON_IsString(value)) {
        quote(out, slice_of(value->valuestring), style->ascii, true);
    } else if (!cJSON_IsNumber(value)) {
        text_put(out, cJSON_IsTrue(value) ? "true" : cJSON_IsFalse(value) ? "false" : "null");
    } else if (json_is_float(value)) {
        json_write_float(out, value->valuedouble);
    } else if (value->valuestring) {
        text_put(out, value->valuestring);
    } else {
        text_put_int(out, (int64_t)value->valuedouble);
    }
}

void json_write(Text *out, const cJSON *value, const JsonStyle *style) {
    static const JsonStyle compact = {.comma = ",", .colon = ":"};
    write_value(out, value, style ? style : &compact, 0);
}
