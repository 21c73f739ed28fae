/* mutate.c: changes an input a little.
 *
 * Most of what ponder parses is JSON, and a change to random bytes of that is refused by the first check. So
 * these changes keep it well-formed: they replace a value, drop or repeat a member, or add one. They go by
 * quotes and brackets, and so find JSON wherever it stands in an input. For binary files there are changes to
 * bytes and integers.
 *
 * New keys and strings come from the file that FUZZ_WORDS names, with a word on each line. seeds.py fills it
 * with the strings in the parser's own source. */
#include <ctype.h>

#include "fuzz.h"

// ---- Chance ----

static uint64_t state;

static size_t below(size_t limit) {
    state = scramble(state);
    return limit ? state % limit : 0;
}

#define ANY_OF(list) ((list)[below(COUNT(list))])

static Slice any_word(void) {
    static Text file;
    static ARRAY(Slice) words;
    if (!words.count) {
        const char *path = environment_or("FUZZ_WORDS", NULL);
        if (path) file = read_file(path);
        for (Slice rest = text_slice(&file); rest.length;) PUSH(&words, take_until(&rest, "\n"));
        PUSH(&words, slice_of("a"));
    }
    return words.items[below(words.count)];
}

// ---- Places in JSON ----

typedef struct {
    size_t start, end;
} Range;

// Replaces a range of the input. The new bytes may be a part of it.
static void splice(Text *input, Range old, Slice new) {
    Text changed = {0};
    text_add(&changed, input->data, old.start);
    text_add(&changed, new.data, new.length);
    text_add(&changed, input->data + old.end, input->length - old.end);
    text_free(input);
    *input = changed;
}

static Slice slice_at(const Text *input, Range range) {
    return (Slice){input->data + range.start, range.end - range.start};
}

// The place of the quote that closes the string which opens at `at`.
static size_t end_of_string(const Text *input, size_t at) {
    at++;
    while (at < input->length && input->data[at] != '"' && input->data[at] != '\n')
        at += input->data[at] == '\\' ? 2 : 1;
    return MIN(at, input->length);
}

// Chooses one of these marks that stands outside strings. The range runs from just after it to the next comma
// or closing bracket of the same depth. After a colon that is a value, and otherwise a member or an item.
static bool find_after(Range *range, const Text *input, const char *marks) {
    size_t n_found = 0;
    for (size_t at = 0; at < input->length; at++) {
        char c = input->data[at];
        if (c == '"') at = end_of_string(input, at);
        if (!c || !strchr(marks, c)) continue;
        n_found++;
        if (!below(n_found)) range->start = at + 1;
    }
    if (!n_found) return false;

    int depth = 0;
    size_t at = range->start;
    for (; at < input->length; at++) {
        char c = input->data[at];
        if (c == '"') at = end_of_string(input, at);
        if (c == '{' || c == '[') depth++;
        if (c == '}' || c == ']') depth--;
        if (depth < 0 || (c == ',' && !depth)) break;
    }
    range->end = MIN(at, input->length);
    return true;
}

// ---- New values ----

static const char *const numbers[] = {
    "0",
    "1",
    "2",
    "3",
    "4",
    "7",
    "8",
    "16",
    "31",
    "32",
    "33",
    "64",
    "128",
    "255",
    "256",
    "1024",
    "65536",
    "-1",
    "-2",
    "0.5",
    "1.0",
    "-0.0",
    "1e-30",
    "1e30",
    "1e308",
    "-1e308",
    "1e999",
    "2147483647",
    "2147483648",
    "-2147483648",
    "4294967296",
    "9007199254740993",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
};

static const char *const oddities[] = {
    "null", "true",  "false",   "[]",          "{}",          "[[]]",       "[{}]",     "[null]",
    "\"\"", "\" \"", "\"\\n\"", "\"\\u0000\"", "\"\\ud83e\"", "\"é🦩\"", "\"%s%n\"", "\"\\u001b[2J\"",
};

static void put_value(Text *out, const Text *input) {
    Range other;
    switch (below(10)) {
    case 0:
    case 1:
    case 2: text_put(out, ANY_OF(numbers)); break;
    case 3:
    case 4: text_put(out, ANY_OF(oddities)); break;
    case 5:
    case 6: json_quote(out, any_word()); break;
    case 7:
        text_put(out, "[");
        put_value(out, input);
        text_put(out, "]");
        break;
    case 8:
        text_put(out, "{");
        json_quote(out, any_word());
        text_put(out, ":");
        put_value(out, input);
        text_put(out, "}");
        break;
    default:
        if (find_after(&other, input, ":")) text_add(out, input->data + other.start, other.end - other.start);
    }
}

// ---- Changes to JSON ----
// Each writes to `new` what is to replace the range that it returns in `old`. It is false if it finds no
// place.

typedef bool Change(Range *old, Text *new, const Text *input);

static bool replace_value(Range *old, Text *new, const Text *input) {
    put_value(new, input);
    return find_after(old, input, below(4) ? ":" : "[");
}

static bool drop_member(Range *old, Text *new, const Text *input) {
    (void)new;
    if (!find_after(old, input, "{[,")) return false;
    if (input->data[old->end] == ',') {
        old->end++;
    } else if (input->data[old->start - 1] == ',') {
        old->start--;
    }
    return true;
}

// Puts the text in `new` before the member at `old`.
static bool insert_before(Range *old, Text *new) {
    if (old->end > old->start) text_put(new, ",");
    old->end = old->start;
    return true;
}

static bool add_member(Range *old, Text *new, const Text *input) {
    json_quote(new, any_word());
    text_put(new, ":");
    put_value(new, input);
    return find_after(old, input, "{") && insert_before(old, new);
}

// The copy goes beside the original, or to any other place.
static bool copy_member(Range *old, Text *new, const Text *input) {
    if (!find_after(old, input, "{[,")) return false;
    text_add(new, input->data + old->start, old->end - old->start);
    if (below(2)) find_after(old, input, "{[,");
    return insert_before(old, new);
}

// ---- Changes to any bytes ----

static Range any_range(const Text *input, size_t longest) {
    size_t start = below(input->length + 1);
    size_t length = below(longest + 1);
    return (Range){start, MIN(start + length, input->length)};
}

static bool replace_digits(Range *old, Text *new, const Text *input) {
    *old = any_range(input, 0);
    while (old->start < input->length && !isdigit((uint8_t)input->data[old->start])) old->start++;
    old->end = old->start + strspn(input->data + old->start, "0123456789");
    text_put(new, ANY_OF(numbers));
    return old->end > old->start;
}

static bool insert_word(Range *old, Text *new, const Text *input) {
    Slice word = any_word();
    text_add(new, word.data, word.length);
    *old = any_range(input, below(2) ? 0 : 8);
    return true;
}

static bool copy_bytes(Range *old, Text *new, const Text *input) {
    Slice bytes = slice_at(input, any_range(input, 40));
    for (size_t n = below(8) ? below(2) : below(100); n; n--) text_add(new, bytes.data, bytes.length);
    *old = any_range(input, 8);
    return true;
}

// It is little-endian and keeps the input's length, as a binary file needs.
static bool overwrite_integer(Range *old, Text *new, const Text *input) {
    uint64_t power = (uint64_t)1 << below(64);
    uint64_t number = below(2) ? below(256) : power - below(2);
    size_t width = (size_t)1 << below(4);
    if (input->length < width) return false;
    old->start = below(input->length - width + 1);
    old->end = old->start + width;
    text_add(new, &number, width);
    return true;
}

static Change *const changes[] = {
    replace_value, replace_value, replace_value,  add_member,  add_member, add_member,
    drop_member,   copy_member,   replace_digits, insert_word, copy_bytes, overwrite_integer,
};

void mutate(Text *input, uint64_t seed) {
    state = seed;
    text_add(input, "", 0);

    // Text has no NUL.
    bool is_binary = memchr(input->data, 0, input->length) != NULL;
    for (bool changed = false; !changed;) {
        Range old;
        Text new = {0};
        Change *change = is_binary && below(4) ? overwrite_integer : ANY_OF(changes);
        changed = change(&old, &new, input);
        if (changed) splice(input, old, text_slice(&new));
        text_free(&new);
    }
}
