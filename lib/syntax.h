/* syntax.h: how a model writes its thoughts and its tool calls, as data.
 *
 * A Syntax holds the literal text of one family's way. Whatever reads such text, writes it, or makes a
 * grammar for it takes the text from here, so they cannot differ. A column that a row does not use is NULL.
 *
 * A "marker" is text that is a single token. It is known by its id, so that other tokens which spell the same
 * text mean nothing. Qwen's markers look like XML and people write about them, so where one marks nothing it
 * is text. Most other families' are "reserved": they are never a part of the content. */
#ifndef PONDER_SYNTAX_H
#define PONDER_SYNTAX_H

#include "base.h"

// ---- Thoughts ----

enum { MAX_THOUGHT_FRAME = 48 };

//   open  after_open  THE THOUGHT  before_close  close  after_close  THE ANSWER
typedef struct {
    const char *open, *close;  // markers. With headed messages, `open` is a whole header

    // The template's own text around them. Its white space is not the same in a whole family.
    char after_open[MAX_THOUGHT_FRAME], before_close[MAX_THOUGHT_FRAME], after_close[MAX_THOUGHT_FRAME];

    const char *label;  // the same as after_open, if that is more than white space
    bool is_reserved;   // so a later `open` begins another thought
} ThoughtSyntax;

// ---- Calls ----

// The shapes that the body of a call takes. The dots are the row's `gap`.
typedef enum {
    NO_CALLS_KNOWN,
    NAME_IN_JSON,     // { name_key : NAME , arguments_key : ARGUMENTS }
    NAME_THEN_JSON,   // name_open NAME name_close ARGUMENTS body_close; or only ARGUMENTS, after a header
    NAME_THEN_PAIRS,  // name_open NAME name_close . PAIRS body_close, where each pair is
                      // key_open KEY key_close . value_open padding VALUE padding value_close .
} CallBody;

enum { MAX_INNER_MARKERS = 4 };

//   list_open . CALL between CALL . list_close       where each call is       open . THE BODY . close
//
// A gap stands only beside a part that the row has.
typedef struct {
    CallBody body;
    const char *open, *close;            // markers, or tags if the tokenizer has no such tokens
    const char *list_open, *list_close;  // the same, around all the calls together
    const char *between;                 // two calls. NULL if a reply has only one
    const char *gap;                     // the white space between the parts of a call

    const char *name_key, *arguments_key;  // in JSON, with their quotes
    bool is_json_list;                     // the calls stand in square brackets

    // A tag is known by its text, and begins with a "<".
    const char *name_open, *name_close, *body_close;  // around a name that stands outside the arguments
    const char *key_open, *key_close;                 // around an argument's name
    const char *json_key_close;                       // in place of key_close, if the value is no string
    const char *value_open, *value_close, *padding;   // around its value, which is raw text

    const char *quote;  // a marker. Keys are then bare, and a string is raw text between two of these

    const char *inner_markers[MAX_INNER_MARKERS];  // any other parts of all this that may be single tokens
    bool is_reserved;
} CallSyntax;

// ---- Headed messages ----

// The reply is a row of messages, and the header of each says what it is. The prompt ends with the role.
//
//   start role  HEADER  body  THE TEXT  end  start role  HEADER  body  THE TEXT  last
typedef struct {
    const char *start, *channel, *body, *end;  // markers
    const char *last[2];                       // markers that end a message, and with it the reply
    const char *role;

    // What a header is read for: a channel after its marker, and a recipient after "to=".
    const char *thought_channel, *thought_recipient, *tool_prefix;

    // How one is written, through its `body`. The first is the usual one.
    const char *answers[2];
    struct {
        const char *before_name, *after_name;
    } calls[2];
} HeaderSyntax;

// ---- The table: syntax.c ----

typedef struct Syntax {
    ThoughtSyntax thought;
    CallSyntax calls;
    HeaderSyntax headers;  // all zero if a thought stands between a pair of markers
} Syntax;

// api/trials.c finds the thoughts and the calls that a chat template uses. They may come from two rows.
enum {
    JSON_IN_TAGS,
    XML_IN_TAGS,
    BARE_JSON,
    KEYS_AND_VALUES,
    KEYS_AND_VALUES_IN_LINES,
    MARKED_STRINGS,
    NAME_AND_ARGS,
    MARKED_JSON_LIST,
    LISTED_JSON,
    LISTED_FENCED_JSON,
    DSML,
    HARMONY,
    ATEM,
    N_SYNTAXES
};
extern const Syntax syntaxes[N_SYNTAXES];

static inline bool syntax_has_headers(const Syntax *s) { return s->headers.body != NULL; }
static inline bool syntax_has_calls(const Syntax *s) { return s->calls.body != NO_CALLS_KNOWN; }

// A bare call has no marker before it, and so must begin the answer.
static inline bool is_bare_call(const CallSyntax *c) {
    return c->body == NAME_IN_JSON && !c->open && !c->list_open;
}
static inline bool syntax_has_bare_calls(const Syntax *s) { return is_bare_call(&s->calls); }

static inline Syntax syntax_without_calls(const Syntax *s) {
    Syntax rest = *s;
    memset(&rest.calls, 0, sizeof rest.calls);
    return rest;
}

static inline const char *or_empty(const char *column) { return column ? column : ""; }

// ---- The markers of calls and headers, by what each does ----

typedef enum {
    NO_MARKER,
    OPENING_MARKER,
    CLOSING_MARKER,
    LIST_OPENING_MARKER,
    LIST_CLOSING_MARKER,
    QUOTE_MARKER,
    INNER_MARKER,  // the first of several
    START_MARKER = INNER_MARKER + MAX_INNER_MARKERS,
    CHANNEL_MARKER,
    BODY_MARKER,
    END_MARKER,
    LAST_MARKER,
    OTHER_LAST_MARKER,
    N_MARKERS
} Marker;

const char *syntax_marker(const Syntax *s, Marker marker);  // its text; or NULL

// A grammar is over bytes, but must not let other tokens spell a marker. So to a grammar each marker is two
// bytes that UTF-8 never holds. These are the first two markers'.
#define CALL_OPEN "\xfe\xfe"
#define CALL_CLOSE "\xff\xfe"
Slice marker_in_grammar(Marker marker);

#endif
