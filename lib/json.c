/* json.c: a strict layer around cJSON.
 *
 * cJSON checks how a document is put together, but is lax about its strings and numbers, and forgets how they
 * were written. So a text is gone over three times:
 *
 *   the scan    refuses what is not strict JSON, mends the escapes that cJSON would mishandle, and notes the
 *               spelling of each number that a double does not describe, such as 1.0 or 9007199254740993
 *   cJSON       builds the tree
 *   a walk      gives those numbers their spellings
 *
 *   1. Memory
 *   2. Parsing
 *   3. Reading and changing   members by exact name, and exact numbers
 *   4. Writing                Python's layout */
#include "json.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "account.h"

#define TREE_NUL "\xc0\x80"         // U+0000 inside a tree. No valid UTF-8 has these bytes
#define REPLACEMENT "\xef\xbf\xbd"  // U+FFFD

// ---- 1. Memory --------------------------------------------------------------
// Within an account cJSON allocates as all our code does, so none of its calls gives NULL. Elsewhere it is a
// program that uses both libraries, and for that nothing changes.

static void *allocate_for_cjson(size_t bytes) {
    return current_account() ? reallocate(NULL, bytes, 1) : malloc(bytes);
}

// cJSON has one allocator for a whole process. This runs before `main`, and before any constructor that names
// no priority, so a program's own choice wins.
__attribute__((constructor(101))) static void set_cjson_allocator(void) {
    cJSON_InitHooks(&(cJSON_Hooks){.malloc_fn = allocate_for_cjson, .free_fn = deallocate});
}

char *json_copy_string(Slice text) {
    char *copy = cJSON_malloc(text.length + 1);
    if (!copy) out_of_memory();
    memcpy(copy, text.data, text.length);
    copy[text.length] = 0;
    return copy;
}

// ---- 2. Parsing -------------------------------------------------------------

enum { ESCAPE_BYTES = 6 };       // of \uXXXX
enum { EXACT_DIGITS = 15 };      // a double holds any integer this long
enum { MAX_NUMBER_BYTES = 63 };  // cJSON reads no more
enum { VALUE_BYTES = 96 };       // the least that a value takes, in a tree and in its account

typedef struct {
    int index;  // among the document's numbers
    Slice text;
} Spelling;

typedef struct {
    const char *start, *at, *end;
    const char *copied;  // `mended` holds the text up to here; it stays empty if nothing needs mending
    Text mended;
    ARRAY(Spelling) spellings;  // of the numbers that a double does not describe: floats and long integers
    int n_numbers;              // met so far: first by the scan, and then again by the walk
    int n_spelt;                // spellings that the walk has given out
} Scan;

// Steps over a \uXXXX, and puts other bytes in its place.
static void replace_escape(Scan *s, const char *replacement) {
    text_add(&s->mended, s->copied, s->at - s->copied);
    text_put(&s->mended, replacement);
    s->at += ESCAPE_BYTES;
    s->copied = s->at;
}

// The code of the \uXXXX at `at`, or -1.
static int escaped_code(const char *at, const char *end) {
    if (end - at < ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u') return -1;

    char hex[5] = {at[2], at[3], at[4], at[5], 0};
    if (strspn(hex, "0123456789abcdefABCDEF") != 4) return -1;
    return (int)strtol(hex, NULL, 16);
}

// A character past U+FFFF is escaped as in UTF-16: a high surrogate and then a low one, with ten bits in
// each.
static bool is_high_surrogate(int code) { return code >= 0xd800 && code < 0xdc00; }
static bool is_low_surrogate(int code) { return code >= 0xdc00 && code < 0xe000; }

// The scan_ functions step over one thing, and return what is wrong with it or NULL.
static const char *scan_escape(Scan *s) {
    int code = escaped_code(s->at, s->end);
    if (code < 0) {
        if (s->end - s->at < 2 || !s->at[1] || !strchr("\"\\/bfnrt", s->at[1])) return "a bad escape";
        s->at += 2;
    } else if (code == 0) {
        replace_escape(s, TREE_NUL);
    } else if (is_high_surrogate(code) && is_low_surrogate(escaped_code(s->at + ESCAPE_BYTES, s->end))) {
        s->at += 2 * ESCAPE_BYTES;
    } else if (is_high_surrogate(code) || is_low_surrogate(code)) {
        replace_escape(s, REPLACEMENT);  // half of a pair is no character
    } else {
        s->at += ESCAPE_BYTES;
    }
    return NULL;
}

static const char *scan_string(Scan *s) {
    s->at++;  // the opening quote

    while (s->at < s->end && *s->at != '"') {
        uint8_t byte = *s->at;
        if (byte < 0x20) return "a control character in a string";

        if (byte == '\\') {
            const char *fault = scan_escape(s);
            if (fault) return fault;
        } else {
            int length = byte < 0x80 ? 1 : utf8_length(s->at, s->end - s->at);
            if (!length) return "invalid UTF-8";
            s->at += length;
        }
    }

    if (s->at == s->end) return "an unfinished string";
    s->at++;  // the closing quote
    return NULL;
}

// These two say whether they found anything to skip.
static bool skip_one_of(Scan *s, const char *set) {
    if (s->at == s->end || !*s->at || !strchr(set, *s->at)) return false;
    s->at++;
    return true;
}

static bool skip_digits(Scan *s) {
    const char *first = s->at;
    while (s->at < s->end && isdigit((uint8_t)*s->at)) s->at++;
    return s->at > first;
}

static const char *scan_number(Scan *s) {
    static const char bad[] = "a bad number";
    const char *first = s->at;

    // The integer part is a lone zero, or digits that begin with another.
    skip_one_of(s, "-");
    bool zero = skip_one_of(s, "0");
    bool digits = skip_digits(s);
    if (zero == digits) return bad;
    const char *integer_end = s->at;

    // A fraction and an exponent may follow, but nothing more that cJSON would take for part of the number.
    if (skip_one_of(s, ".")) {
        if (!skip_digits(s)) return bad;
    }
    if (skip_one_of(s, "eE")) {
        skip_one_of(s, "+-");
        if (!skip_digits(s)) return bad;
    }
    if (skip_one_of(s, ".eE+-")) return bad;

    // Keep its spelling, if its value will not tell all.
    Slice text = {.data = first, .length = s->at - first};
    if (text.length > MAX_NUMBER_BYTES) return "a number of more than 63 characters";
    bool is_float = s->at > integer_end;
    if (is_float || text.length > EXACT_DIGITS)
        PUSH(&s->spellings, (Spelling){.index = s->n_numbers, .text = text});
    s->n_numbers++;
    return NULL;
}

// What cannot stand between values. The usual slips of a file that was written by hand are told by name.
static const char *find_slip(const Scan *s) {
    uint8_t c = *s->at;
    if (s->at - s->start < 2 && (c == 0 || c >= 0xfe)) return "UTF-16, where it must be UTF-8,";
    if (c > '~' || (c < ' ' && c != '\n' && c != '\r' && c != '\t')) return "an unexpected character";
    if (c == '/' || c == '#') return "a comment";
    if (c == '`') return "a Markdown code fence";
    if (c != ',') return NULL;

    const char *next = s->at + 1;
    while (next < s->end && isspace((uint8_t)*next)) next++;
    return next < s->end && (*next == ']' || *next == '}') ? "a trailing comma" : NULL;
}

static const char *scan_document(Scan *s) {
    int depth = 0;
    int values = 0;
    while (s->at < s->end) {
        uint8_t c = *s->at;
        if (c == '"' || c == '-' || isdigit(c)) {
            const char *fault = c == '"' ? scan_string(s) : scan_number(s);
            if (fault) return fault;
            continue;
        }
        const char *slip = find_slip(s);
        if (slip) return slip;

        // The rest is cJSON's to check. Only its cost is bounded here: it recurses at each level, and
        // allocates for each value.
        if (c == '[' || c == '{') {
            depth++;
            values++;
        } else if (c == ']' || c == '}') {
            depth--;
        } else if (c == ',') {
            values++;
        }
        if (depth > JSON_MAX_DEPTH) return "more than 128 levels of nesting";
        if (values > JSON_MAX_VALUES) return "more than 4 million values";
        s->at++;
    }

    // A few megabytes of text can make a huge tree. If that would be refused half way, it is not begun.
    expect_memory((size_t)values * VALUE_BYTES);
    return NULL;
}

// A walk meets the numbers in the order of the text. Each keeps its spelling in the unused valuestring.
static void attach_spellings(Scan *s, cJSON *value) {
    for (; value && s->n_spelt < s->spellings.count; value = value->next) {
        if (!cJSON_IsNumber(value)) {
            attach_spellings(s, value->child);
            continue;
        }

        const Spelling *next = &s->spellings.items[s->n_spelt];
        if (next->index == s->n_numbers) {
            value->valuestring = json_copy_string(next->text);
            s->n_spelt++;
        }
        s->n_numbers++;
    }
}

static cJSON *build_tree(Scan *s, Error *error) {
    // Most texts need no mending, and are not copied.
    Slice text = {.data = s->start, .length = s->end - s->start};
    if (s->mended.length) {
        text_add(&s->mended, s->copied, s->end - s->copied);
        text = text_slice(&s->mended);
    }

    const char *stop = text.data;
    cJSON *root = cJSON_ParseWithLengthOpts(text.data, text.length, &stop, false);
    if (!root) {
        error_set(error, "invalid JSON: a syntax error near byte %td", stop - text.data);
        return NULL;
    }

    // cJSON stops after the first value. Only white space may follow it.
    const char *end = text.data + text.length;
    while (stop < end && isspace((uint8_t)*stop)) stop++;
    if (stop < end) {
        error_set(error, "invalid JSON: trailing text near byte %td", stop - text.data);
        cJSON_Delete(root);
        return NULL;
    }

    s->n_numbers = 0;
    attach_spellings(s, root);
    return root;
}

cJSON *json_parse(const char *text, size_t length, Error *error) {
    const char *start = without_byte_order_mark((Slice){text, length}).data;
    Scan s = {.start = start, .at = start, .copied = start, .end = text + length};

    cJSON *root = NULL;
    const char *fault = s.at == s.end ? "no text" : scan_document(&s);
    if (fault) {
        error_set(error, "invalid JSON: %s at byte %td", fault, s.at - text);
    } else {
        root = build_tree(&s, error);
    }

    text_free(&s.mended);
    free(s.spellings.items);
    return root;
}

cJSON *json_load(const char *path, Error *error) {
    Text text = {0};
    if (!file_read(&text, path, JSON_MAX_FILE, error)) {
        text_free(&text);
        return NULL;
    }

    cJSON *root = json_parse(text.data, text.length, error);
    text_free(&text);
    if (cJSON_IsObject(root)) return root;

    error_set(error, "%s: %s", path, root ? "expected a JSON object" : error->message);
    cJSON_Delete(root);
    return NULL;
}

// ---- 3. Reading and changing ------------------------------------------------

cJSON *json_get(const cJSON *object, const char *name) {
    if (!cJSON_IsObject(object)) return NULL;

    // The last of that name wins, as in Python.
    cJSON *found = NULL;
    for (cJSON *member = object->child; member; member = member->next)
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
    // There may be several of that name.
    cJSON *member = object->child;
    while (member) {
        cJSON *next = member->next;
        if (!strcmp(member->string, name)) {
            cJSON_DetachItemViaPointer(object, member);
            cJSON_Delete(member);
        }
        member = next;
    }

    cJSON_AddItemToObject(object, name, value);
}

void json_copy(cJSON *to, const char *new_name, const cJSON *from, const char *name) {
    const cJSON *value = json_get(from, name);
    if (value) json_set(to, new_name, cJSON_Duplicate(value, true));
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

// Past 2^53 a double skips some integers, so it may not be the one that was meant.
static bool is_exact_integer(double x) { return x == floor(x) && fabs(x) <= 0x1p53; }

JsonTypes json_type_of(const cJSON *value) {
    if (cJSON_IsNumber(value))
        return value->valuedouble == floor(value->valuedouble) ? JSON_INTEGERS : JSON_FRACTIONS;
    if (cJSON_IsObject(value)) return JSON_OBJECTS;
    if (cJSON_IsArray(value)) return JSON_ARRAYS;
    if (cJSON_IsString(value)) return JSON_STRINGS;
    return cJSON_IsBool(value) ? JSON_BOOLEANS : JSON_NULLS;
}

bool json_is_float(const cJSON *number) {
    if (number->valuestring) return strpbrk(number->valuestring, ".eE") != NULL;
    return !is_exact_integer(number->valuedouble);
}

bool json_integer(int64_t *out, const cJSON *number) {
    if (!number || !cJSON_IsNumber(number)) return false;

    // A long integer is read from its spelling, since its double was rounded.
    if (number->valuestring && !json_is_float(number)) {
        errno = 0;
        *out = strtoll(number->valuestring, NULL, 10);
        return errno == 0;
    }

    if (!is_exact_integer(number->valuedouble)) return false;
    *out = (int64_t)number->valuedouble;
    return true;
}

void json_bytes(Text *out, const char *string) {
    const char *nul;
    while ((nul = strstr(string, TREE_NUL))) {
        text_add(out, string, nul - string);
        text_put_char(out, 0);
        string = nul + strlen(TREE_NUL);
    }
    text_put(out, string);
}

cJSON *json_from_bytes(Slice bytes) {
    Text text = {0};
    for (size_t i = 0; i < bytes.length; i++) {
        if (bytes.data[i]) {
            text_put_char(&text, bytes.data[i]);
        } else {
            text_put(&text, TREE_NUL);
        }
    }

    cJSON *string = cJSON_CreateString(text_slice(&text).data);
    text_free(&text);
    return string;
}

// ---- 4. Writing -------------------------------------------------------------

static void put_escaped(Text *out, uint32_t code) {
    // A few characters have a short form: a backslash and a letter.
    static const char characters[] = "\"\\\b\f\n\r\t";
    static const char letters[] = "\"\\bfnrt";
    const char *known = code && code < 0x80 ? strchr(characters, (int)code) : NULL;

    if (known) {
        char short_form[] = {'\\', letters[known - characters]};
        text_add(out, short_form, sizeof short_form);
    } else if (code < 0x10000) {
        text_printf(out, "\\u%04x", code);
    } else {
        uint32_t high = 0xd800 + ((code - 0x10000) >> 10);
        uint32_t low = 0xdc00 + (code & 0x3ff);
        text_printf(out, "\\u%04x\\u%04x", high, low);
    }
}

// `bytes` are one well-formed character.
static uint32_t decode_utf8(const char *bytes, int length) {
    if (length == 1) return (uint8_t)bytes[0];

    uint32_t code = (uint8_t)bytes[0] & (0x7f >> length);
    for (int i = 1; i < length; i++) code = (code << 6) | (bytes[i] & 0x3f);
    return code;
}

static bool needs_escape(uint8_t first_byte, bool ascii) {
    return first_byte < ' ' || first_byte == '"' || first_byte == '\\' || (ascii && first_byte > '~');
}

// Most characters stand for themselves, so they are copied a run at a time.
static void escape(Text *out, Slice bytes, bool ascii, bool from_tree) {
    const char *at = bytes.data;
    const char *end = at + bytes.length;
    const char *run = at;  // the first byte not yet written

    while (at < end) {
        uint8_t c = *at;
        int length = c < 0x80 ? 1 : utf8_length(at, end - at);
        if (length && !needs_escape(c, ascii)) {
            at += length;
            continue;
        }

        // Find the character to escape. A length of 0 means that the bytes here are not UTF-8.
        uint32_t code;
        if (length) {
            code = decode_utf8(at, length);
        } else if (!from_tree) {
            code = 0xfffd;
            length = 1;
        } else if (c == (uint8_t)TREE_NUL[0] && end - at > 1) {
            code = 0;
            length = 2;
        } else {
            at++;  // a tree's strings were checked when parsed, so an odd byte is there on purpose
            continue;
        }

        text_add(out, run, at - run);
        put_escaped(out, code);
        at += length;
        run = at;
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
    if (isnan(number)) {
        text_put(out, "NaN");
        return;
    }
    if (isinf(number)) {
        text_put(out, number < 0 ? "-Infinity" : "Infinity");
        return;
    }

    // Find the fewest decimals that read back as the same double: 1e-01, then 1.2e-01, then 1.25e-01.
    const size_t start = out->length;
    int decimals = 0;
    for (;; decimals++) {
        text_printf(out, "%.*e", decimals, number);
        if (strtod(out->data + start, NULL) == number) break;
        text_truncate(out, start);
    }

    // Python keeps the exponent only for the very small and the very large. The rest have at least one
    // decimal.
    int exponent = (int)strtol(strchr(out->data + start, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) return;
    text_truncate(out, start);
    text_printf(out, "%.*f", MAX(decimals - exponent, 1), number);
}

static void write_number(Text *out, const cJSON *number) {
    if (isinf(number->valuedouble)) {
        text_put(out, number->valuedouble < 0 ? "-1e999" : "1e999");  // as it came, since Infinity is no JSON
    } else if (json_is_float(number)) {
        json_write_float(out, number->valuedouble);
    } else if (number->valuestring) {
        text_put(out, number->valuestring);
    } else {
        text_put_int(out, (int64_t)number->valuedouble);
    }
}

static int by_name(const void *a, const void *b) {
    const cJSON *x = *(cJSON *const *)a;
    const cJSON *y = *(cJSON *const *)b;
    return strcmp(x->string, y->string);
}

static void new_line(Text *out, const JsonStyle *style, int depth) {
    if (!style->indent) return;
    text_put_char(out, '\n');
    for (int level = 0; level < depth; level++) text_put(out, style->indent);
}

static void write_value(Text *out, const cJSON *value, const JsonStyle *style, int depth);

static void write_container(Text *out, const cJSON *container, const JsonStyle *style, int depth) {
    // The members are listed apart, so that sorting leaves the tree as it is.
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

    // An empty one stays on one line.
    if (members.count) new_line(out, style, depth);
    text_put_char(out, object ? '}' : ']');
    free(members.items);
}

static void write_value(Text *out, const cJSON *value, const JsonStyle *style, int depth) {
    if (cJSON_IsObject(value) || cJSON_IsArray(value)) {
        write_container(out, value, style, depth);
    } else if (cJSON_IsString(value)) {
        quote(out, slice_of(value->valuestring), style->ascii, true);
    } else if (cJSON_IsNumber(value)) {
        write_number(out, value);
    } else if (cJSON_IsBool(value)) {
        text_put(out, cJSON_IsTrue(value) ? "true" : "false");
    } else {
        text_put(out, "null");
    }
}

void json_write(Text *out, const cJSON *value, const JsonStyle *style) {
    static const JsonStyle compact = {.comma = ",", .colon = ":"};
    write_value(out, value, style ? style : &compact, 0);
}
