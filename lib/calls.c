/* calls.c: finds the tool calls in what a model writes.
 *
 * Models slip: they drop a tag, double one, or quote one inside a value. The rule is to recover the call, or
 * else to return it as text. A slip is mended only where it has one likely meaning, since a wrong call gets
 * run and a text only gets read.
 *
 *   IN_TEXT --> BEFORE_BODY --+--> IN_JSON <--> IN_ARGUMENTS --------------+--> AFTER_BODY --> IN_TEXT
 *                             +--> IN_NAME --+--> IN_OBJECT ---------------+
 *                             +--------------+--> IN_PAIRS <--> IN_VALUE --+
 *
 * The text is cut into lexemes: a tag, a marker, or else a byte. Each state has a function that takes one. It
 * returns false if it has changed the state and left the lexeme to the new one.
 *
 * A call that has been sent cannot be taken back, so it waits until it is whole. But a long one must be seen
 * as it grows. If that fails after all, its arguments never get their closing brace, and so cannot be run.
 *
 *   1. Pieces            what comes out
 *   2. A call            begun, and then handed over or given up
 *   3. A body in JSON
 *   4. A name by itself  and the object that follows it
 *   5. A body in tags
 *   6. Around a body     markers, and what models put in their place
 *   7. Lexemes           what goes in */
#include "calls.h"

#include <ctype.h>
#include <stdlib.h>

#include "arguments.h"

typedef enum {
    IN_TEXT,
    BEFORE_BODY,
    IN_JSON,
    IN_ARGUMENTS,
    IN_NAME,
    IN_OBJECT,
    IN_PAIRS,
    BEFORE_VALUE_OPEN,
    IN_VALUE,
    PAST_KEY,  // these five are in a value, past tags that may end it or be a part of it
    PAST_VALUE_CLOSE,
    PAST_BODY_CLOSE,
    PAST_CLOSE,
    PAST_PROSE,
    AFTER_BODY,
    DONE,
} State;

typedef enum {
    PLAIN,
    NAME_TAG,  // <function=f>
    KEY_TAG,   // <parameter=k>
    VALUE_OPEN,
    VALUE_CLOSE,
    BODY_CLOSE,
    OPEN,  // the markers
    CLOSE,
    QUOTE,
    ENDED,  // of the text, by the model's choice or by a limit
    CUT,
    PART_OF_TAG,
} Lexeme;

typedef struct {  // how a lexeme is spelt. With a `close`, a word stands between the two
    Lexeme lexeme;
    const char *open, *close;
} TagForm;

typedef enum { MARKED, BARE, UNMARKED } Opening;  // a bare call needs no marker; an unmarked one has lost it

typedef struct {  // a part of the text
    size_t start, end;
} Extent;

typedef struct {  // the raw value that is being read
    size_t start;
    size_t n_added;    // the place up to which the arguments have it
    size_t end;        // where it ends, if the tags since then do end it
    bool is_tight;     // no padding came after its key
    bool quotes_tags;  // it holds some
    int depth;         // of the pairs that it quotes

    // The first of the tags that may end it.
    Lexeme ender;
    Extent ender_text;
    bool ender_stands;  // where such a tag belongs: at the start of a line, unless the value is tight
    size_t prose;       // where text follows those tags
} RawValue;

typedef struct {  // the call that is being read
    Opening opening;
    size_t start;
    bool starts_line, is_fenced, is_listed;
    const CallSyntax *syntax;
    const char *name;  // once it is known
    size_t n_sent;     // bytes of its arguments
    size_t head;       // where a name that stands by itself begins

    // In JSON.
    Literal literal;
    int member_depth;
    enum { NAME_MEMBER, ARGUMENTS_MEMBER, TYPE_MEMBER, ID_MEMBER, READ_MEMBER } member;
    bool has_arguments, has_id, has_comma_after;

    // In tags.
    RawValue value;
    bool was_mended;  // a value had lost its closing tag
    Extent stray;     // text after a closing tag, which was taken for a part of the value
} Call;

typedef struct {
    PieceKind kind;
    size_t length;
} Waiting;

struct CallReader {
    CallRules rules;
    const CallSyntax *own;
    const CallSyntax *pairs;  // the row whose tags are lexemes; or NULL
    ARRAY(TagForm) tags;
    bool hides_markup;  // the markers and tags are reserved, and so are left out of the text
    CallTally tally;

    Text written;      // since the last time that nothing was held
    Text stand_ins;    // for each of those bytes, if any are hidden: AS_WRITTEN, LEFT_OUT, or another byte
    size_t at, end;    // the lexeme that is being read
    size_t bracket;    // the place of the last "<"
    bool starts_line;  // only white space comes before it in its line
    State state;

    // In text.
    bool follows_call;
    bool follows_failure;  // what comes may be the rest of a body that was given up
    bool in_fence;         // of Markdown, where a call is only an example
    int n_backticks;

    Call call;
    Arguments arguments;
    Text json;   // of the call's own member that is being read
    Text early;  // arguments that wait for the name

    ARRAY(Waiting) pieces;
    Text said;  // their texts, end to end
    int n_taken;
    size_t bytes_taken;
};

static Slice text_of(const CallReader *r, size_t start, size_t end) {
    return (Slice){text_slice(&r->written).data + start, end - start};
}

static Slice lexeme_text(const CallReader *r) { return text_of(r, r->at, r->end); }

// Is the lexeme one of these bytes?
static bool is_byte(const CallReader *r, const char *set) {
    Slice text = lexeme_text(r);
    return text.length == 1 && text.data[0] && strchr(set, text.data[0]);
}

static bool is_space(const CallReader *r) { return is_byte(r, " \t\r\n"); }

// ---- 1. Pieces --------------------------------------------------------------

static void say(CallReader *r, PieceKind kind, Slice text) {
    if (!text.length) return;
    text_add(&r->said, text.data, text.length);

    Waiting *last = r->pieces.count ? &r->pieces.items[r->pieces.count - 1] : NULL;
    if (last && last->kind == kind && r->n_taken < r->pieces.count) {
        last->length += text.length;
    } else {
        PUSH(&r->pieces, (Waiting){kind, text.length});
    }
}

enum { AS_WRITTEN, LEFT_OUT };

// If these bytes come out as text, then only as this one.
static void hide(CallReader *r, size_t start, size_t end, char stand_in) {
    if (!r->hides_markup || start == end) return;
    memset(r->stand_ins.data + start, LEFT_OUT, end - start);
    r->stand_ins.data[start] = stand_in;
}

static void say_text(CallReader *r, size_t start, size_t end) {
    Slice text = text_of(r, start, end);
    for (size_t i = 0; i < text.length; i++) {
        r->n_backticks = text.data[i] == '`' ? r->n_backticks + 1 : 0;
        if (r->n_backticks == 3) r->in_fence = !r->in_fence;
    }
    if (!r->hides_markup) {
        say(r, PIECE_TEXT, text);
        return;
    }

    for (size_t i = start; i < end; i++) {
        const char *stand_in = &r->stand_ins.data[i];
        if (*stand_in != LEFT_OUT)
            say(r, PIECE_TEXT, (Slice){*stand_in == AS_WRITTEN ? &r->written.data[i] : stand_in, 1});
    }
}

bool calls_take(Piece *piece, CallReader *r) {
    if (r->n_taken == r->pieces.count) return false;
    Waiting next = r->pieces.items[r->n_taken++];
    *piece = (Piece){next.kind, {r->said.data + r->bytes_taken, next.length}};
    r->bytes_taken += next.length;
    return true;
}

Slice calls_take_text(CallReader *r) {
    Piece piece = {0};
    if (r->n_taken < r->pieces.count && r->pieces.items[r->n_taken].kind == PIECE_TEXT) calls_take(&piece, r);
    return piece.text;
}

// Up to the first call, what is said is what was written.
Slice calls_held(const CallReader *r) { return text_of(r, r->bytes_taken, r->written.length); }

CallTally calls_tally(const CallReader *r) { return r->tally; }

// ---- 2. A call --------------------------------------------------------------

static void begin_call(CallReader *r, Opening opening) {
    r->call = (Call){.opening = opening, .start = r->at, .starts_line = r->starts_line};
    r->state = BEFORE_BODY;
    r->follows_call = r->follows_failure = false;
}

// False if no such tool is on offer.
static bool name_call(CallReader *r, Slice name) {
    const cJSON *tool;
    cJSON_ArrayForEach (tool, r->rules.tools) {
        const cJSON *function = json_get(tool, "function");
        const char *offered = json_string(function, "name", "");
        if (!name.length || !slice_is(name, offered)) continue;

        r->call.name = offered;
        arguments_start(&r->arguments, json_get(function, "parameters"), r->rules.exact);
        return true;
    }
    return false;
}

static void send_call_so_far(CallReader *r) {
    Call *call = &r->call;
    const Text *json = &r->arguments.json;
    if (!call->n_sent) say(r, PIECE_NAME, slice_of(call->name));
    say(r, PIECE_ARGUMENTS, (Slice){json->data + call->n_sent, json->length - call->n_sent});
    call->n_sent = json->length;
}

// A call that has lost its marker is in doubt until its very end.
static bool is_too_long_to_hold(const CallReader *r) {
    return r->call.name && r->call.opening != UNMARKED && r->arguments.json.length > HELD_ARGUMENT_BYTES;
}

// These two end the call before the lexeme, and leave that to the next state.

static bool hand_over(CallReader *r) {
    text_put_char(&r->arguments.json, '}');
    send_call_so_far(r);
    say(r, PIECE_TEXT, text_slice(&r->arguments.left_out));

    r->tally.n_whole++;
    bool is_framed_so = !r->call.is_fenced && r->call.is_listed == r->call.syntax->is_json_list;
    bool is_as_in_row = r->call.opening != UNMARKED && is_framed_so;
    r->tally.syntax = is_as_in_row ? r->call.syntax : NULL;
    r->call.name = NULL;
    r->state = r->rules.single ? DONE : IN_TEXT;
    r->follows_call = true;
    return false;
}

static bool give_up(CallReader *r) {
    if (r->call.n_sent) r->tally.n_unfinished++;
    say_text(r, r->call.start, r->at);

    bool had_body = r->call.syntax || r->own->is_reserved;
    r->follows_failure = r->call.name || (had_body && r->call.opening == MARKED);
    r->call.name = NULL;
    r->state = IN_TEXT;
    return false;
}

// ---- 3. A body in JSON ------------------------------------------------------
// The call's own members are read here, and its arguments by arguments.c. Any other member may be an argument
// that has strayed, or show that the object is no call at all.

static bool key_is(const char *key, const char *quoted) {
    return strlen(quoted) == strlen(key) + 2 && starts_with(quoted + 1, key);
}

static bool is_arguments_key(const CallReader *r, const char *key) {
    for (const Syntax *row = syntaxes; row < syntaxes + N_SYNTAXES; row++)
        if (row->calls.body == NAME_IN_JSON && key_is(key, row->calls.arguments_key)) return true;
    return key_is(key, r->call.syntax->arguments_key) || !strcmp(key, "args") || !strcmp(key, "input");
}

static bool begin_member(CallReader *r, const char *key, char first_byte) {
    Call *call = &r->call;
    bool is_function = !strcmp(key, "function");
    if (is_function && first_byte == '{') {
        call->member_depth++;  // OpenAI's wrapper, as in the list of tools
    } else if (is_function || key_is(key, call->syntax->name_key)) {
        call->member = NAME_MEMBER;
    } else if (!strcmp(key, "type")) {
        call->member = TYPE_MEMBER;
    } else if (!strcmp(key, "id")) {
        call->member = ID_MEMBER;
        call->has_id = true;
    } else if (is_arguments_key(r, key) && !call->has_arguments) {
        call->member = ARGUMENTS_MEMBER;
        call->has_arguments = true;

        // The usual case: the name is known, so the arguments need not wait.
        if (call->name && first_byte == '{') r->state = IN_ARGUMENTS;
    } else {
        return false;
    }
    return true;
}

// Arguments may come before the name, or as a string that holds their JSON.
static bool read_early_arguments(CallReader *r) {
    Slice json = text_slice(&r->early);
    if (!json.length) return true;
    bool is_object = arguments_read_json(&r->arguments, &json) == LITERAL_ENDS;
    bool is_all = strspn(json.data, " \t\r\n") == json.length;
    r->early.length = 0;
    return is_object && is_all;
}

static bool end_member(CallReader *r) {
    Call *call = &r->call;
    cJSON *value = json_parse(r->json.data, r->json.length, &(Error){0});
    const char *string = cJSON_GetStringValue(value);

    bool is_sound = true;
    if (call->member == NAME_MEMBER) {
        is_sound = string && (call->name ? !strcmp(string, call->name) : name_call(r, slice_of(string)));
    } else if (call->member == TYPE_MEMBER) {
        is_sound = string && !strcmp(string, "function");
    } else if (call->member == ARGUMENTS_MEMBER && string) {
        json_bytes(&r->early, string);
    } else if (call->member == ARGUMENTS_MEMBER && !cJSON_IsNull(value) && strcmp(r->json.data, "[]") != 0) {
        text_add(&r->early, r->json.data, r->json.length);
    }
    cJSON_Delete(value);
    return is_sound && (!call->name || read_early_arguments(r));
}

static bool end_json_body(CallReader *r) {
    r->state = AFTER_BODY;
    if (!r->call.name) return false;
    return !(r->call.has_id && r->arguments.declared.count && arguments_lack(&r->arguments, slice_of("id")));
}

// Takes bytes off the front, for as long as they belong to the call's own members. False if they are wrong.
static bool read_members(CallReader *r, Slice *bytes) {
    Call *call = &r->call;
    while (bytes->length && r->state == IN_JSON) {
        LiteralEvent event = literal_next(&r->json, &call->literal, bytes);
        int depth = call->literal.depth;
        if (event == LITERAL_WRONG) return false;
        if (event == LITERAL_GOES_ON || depth > call->member_depth) continue;

        bool is_sound = true;
        if (depth == call->member_depth && event == LITERAL_BEGINS) {
            char *key = literal_key(&r->json);
            is_sound = begin_member(r, key, bytes->data[0]);
            free(key);
        } else if (depth == call->member_depth) {
            is_sound = end_member(r);
        } else if (event == LITERAL_ENDS) {
            call->member_depth--;
            if (depth == 0) is_sound = end_json_body(r);
        }
        if (!is_sound) return false;
        r->json.length = 0;
    }
    return true;
}

// The last brace is often missing. But one that was lost earlier would have put an argument inside another.
static bool may_lack_last_brace(CallReader *r, Lexeme lexeme) {
    const Call *call = &r->call;
    bool is_between_members = call->literal.place == AFTER_VALUE && call->literal.depth == call->member_depth;
    bool has_said_all = lexeme == CLOSE || (call->has_arguments && lexeme != CUT);
    return is_between_members && has_said_all && end_json_body(r) && !arguments_end_in_others(&r->arguments);
}

static bool read_in_json(CallReader *r, Lexeme lexeme) {
    Call *call = &r->call;
    const Literal *literal = r->state == IN_JSON ? &call->literal : &r->arguments.literal;

    // A marker inside a string is only text, unless nothing yet shows that this is a call.
    bool is_quoted = literal->place == IN_STRING && !literal->is_key && (call->name || call->has_arguments);
    bool is_marker = lexeme == OPEN || lexeme == CLOSE;
    if (lexeme != PLAIN && !(is_marker && is_quoted)) {
        if (r->state == IN_JSON && may_lack_last_brace(r, lexeme)) return false;
        return give_up(r);
    }

    // Some templates show a call in doubled braces, as Python's format strings want them.
    if (is_byte(r, "{") && literal->place == BEFORE_KEY && slice_is(text_slice(&r->json), "{")) return true;

    Slice bytes = lexeme_text(r);
    if (!read_members(r, &bytes)) return give_up(r);
    if (r->state != IN_ARGUMENTS) return true;

    LiteralEvent event = arguments_read_json(&r->arguments, &bytes);
    if (event == LITERAL_WRONG) return give_up(r);
    if (event == LITERAL_ENDS) {
        r->state = IN_JSON;
        call->member = READ_MEMBER;
        read_members(r, &(Slice){"{}", 2});  // in their place
    }
    return true;
}

// ---- 4. A name by itself ----------------------------------------------------
// In these syntaxes the name has neither quotes nor a tag around it. The text up to the arguments, which is
// called the head here, is gathered and then searched for it:
//
//   call:f{        f[ARGS]{        function<｜tool▁sep｜>f ```json {        f<arg_key>

enum { MAX_HEAD_BYTES = 512 };

static bool has_name_by_itself(const CallSyntax *row) {
    return row->body == NAME_THEN_JSON || (row->body == NAME_THEN_PAIRS && !row->name_open);
}

// What follows the name may be anything if an object comes next. If not, it might be a lost argument.
static bool read_head(CallReader *r, bool object_follows) {
    const char *open = or_empty(r->own->name_open);
    Slice head = text_of(r, r->call.head, r->at);
    if (head.length < strlen(open) || !starts_with(head.data, open)) return false;

    // Whatever ends the head also ends these searches.
    const char *name = head.data + strlen(open);
    size_t length = strcspn(name, " \t\r\n[{<");
    const char *rest = name + length;
    if (starts_with(rest, or_empty(r->own->name_close))) rest += strlen(or_empty(r->own->name_close));
    bool is_all = rest + strspn(rest, " \t\r\n") >= head.data + head.length;
    return (object_follows || is_all) && name_call(r, (Slice){name, length});
}

static bool read_in_name(CallReader *r, Lexeme lexeme) {
    bool object_follows = r->own->body == NAME_THEN_JSON && is_byte(r, "{");
    if (object_follows || lexeme == KEY_TAG || lexeme == CLOSE) {
        if (!read_head(r, object_follows)) return give_up(r);
        r->state = object_follows ? IN_OBJECT : IN_PAIRS;
        return false;
    }

    // A second word shows that this is prose, in which the marker was only mentioned.
    const char *text = r->written.data;
    bool is_prose = r->at > r->call.head && text[r->at - 1] == ' ' && isalpha((uint8_t)text[r->at]);
    return lexeme == PLAIN && !is_prose && r->end - r->call.head <= MAX_HEAD_BYTES ? true : give_up(r);
}

// The arguments are one object, in JSON or in Gemma's spelling. A marker inside a string is only text.
static bool read_in_object(CallReader *r, Lexeme lexeme) {
    bool is_quoted = r->arguments.literal.place == IN_STRING && (lexeme == OPEN || lexeme == CLOSE);
    if (lexeme != PLAIN && lexeme != QUOTE && !is_quoted) {
        // A message to a tool may have an empty body.
        if (lexeme != ENDED || r->at > r->call.start) return give_up(r);
        return hand_over(r);
    }

    Slice bytes = lexeme_text(r);
    LiteralEvent event = r->own->quote ? arguments_read_marked(&r->arguments, bytes, lexeme == QUOTE)
                                       : arguments_read_json(&r->arguments, &bytes);
    if (event == LITERAL_WRONG) return give_up(r);
    if (event == LITERAL_ENDS) r->state = AFTER_BODY;
    return true;
}

// ---- 5. A body in tags ------------------------------------------------------
// A value is raw text, so it may hold any tag. A closing tag ends it only if the call goes on from there:
//
//   Close it with </parameter> and go on.      text follows, so the tag is text too
//   </parameter>                               a key follows, so this one ends the value
//   <parameter=pages>
//
// A value that has lost its closing tag ends at the next key, or with the body. That is a guess, and so is
// made only in a call whose values quote no tags from there on.

// The k of <parameter=k>. Models may put it in quotes.
static Slice tag_contents(const CallReader *r, Slice tag, const char *open, const char *close) {
    Slice inside = {tag.data + strlen(open), tag.length - strlen(open) - strlen(close)};
    if (r->rules.exact) return inside;

    while (inside.length && strchr(" \"'", inside.data[inside.length - 1])) inside.length--;
    while (inside.length && strchr(" \"'", inside.data[0]))
        inside = (Slice){inside.data + 1, inside.length - 1};
    return inside;
}

static Slice name_in_tag(const CallReader *r) {
    return tag_contents(r, lexeme_text(r), r->pairs->name_open, r->pairs->name_close);
}

// Some syntaxes say by the end of a key's tag whether its value is a string.
static const char *key_close_of(const CallReader *r, Extent tag) {
    const char *close = r->pairs->json_key_close;
    bool is_json = close && starts_with(r->written.data + tag.end - strlen(close), close);
    return is_json ? close : r->pairs->key_close;
}

static Slice key_in_tag(const CallReader *r, Extent tag) {
    return tag_contents(r, text_of(r, tag.start, tag.end), r->pairs->key_open, key_close_of(r, tag));
}

static bool is_padding(const CallReader *r) {
    return r->pairs->padding && slice_is(lexeme_text(r), r->pairs->padding);
}

static void begin_raw_text(CallReader *r, size_t start) {
    r->call.value = (RawValue){.start = start, .n_added = start, .is_tight = true};
    r->state = IN_VALUE;
}

static void begin_value(CallReader *r, Extent key_tag) {
    bool is_string = r->pairs->json_key_close && key_close_of(r, key_tag) == r->pairs->key_close;
    arguments_begin_raw(&r->arguments, key_in_tag(r, key_tag), is_string);
    begin_raw_text(r, key_tag.end);
    if (r->pairs->value_open) r->state = BEFORE_VALUE_OPEN;
}

static bool read_before_value_open(CallReader *r, Lexeme lexeme) {
    if (lexeme == VALUE_OPEN) begin_raw_text(r, r->end);
    return lexeme == VALUE_OPEN || is_space(r) ? true : give_up(r);
}

static void add_to_value(CallReader *r, size_t end) {
    RawValue *value = &r->call.value;
    arguments_add_raw(&r->arguments, text_of(r, value->n_added, end));
    value->n_added = end;
}

// The value ends before its ender. The lexeme is left to the state `next`.
static bool end_value(CallReader *r, State next) {
    Call *call = &r->call;
    size_t n_left_out = r->arguments.left_out.length;
    if (!arguments_end_raw(&r->arguments)) return give_up(r);

    // After a guess, anything else that is odd speaks against it.
    bool is_odd = call->value.quotes_tags || r->arguments.left_out.length > n_left_out;
    if (call->value.ender != VALUE_CLOSE) call->was_mended = true;
    if (call->was_mended && is_odd) return give_up(r);

    if (call->stray.start && !call->stray.end) call->stray.end = MAX(call->value.end, call->stray.start);
    r->state = next;
    return false;
}

// The lexeme may end the value. What follows it will show.
static bool hold_ender(CallReader *r, Lexeme lexeme, State next) {
    RawValue *value = &r->call.value;
    const char *padding = or_empty(r->pairs->padding);
    size_t n = strlen(padding);
    bool follows_padding = r->at >= value->n_added + n && slice_is(text_of(r, r->at - n, r->at), padding);
    value->end = follows_padding ? r->at - n : r->at;
    add_to_value(r, value->end);

    value->ender = lexeme;
    value->ender_text = (Extent){r->at, r->end};
    value->ender_stands = r->starts_line || value->is_tight;
    r->state = next;
    return true;
}

// The tags that were held are a part of the value.
static bool resume_value(CallReader *r) {
    RawValue *value = &r->call.value;

    // Where values have no lines of their own, a closing tag looks real only if another tag follows it.
    bool looks_real = value->ender_stands && (r->pairs->padding || r->written.data[r->at] == '<');
    if (value->ender == VALUE_CLOSE && looks_real) r->call.stray = (Extent){value->ender_text.end, 0};
    value->quotes_tags = true;
    r->state = IN_VALUE;
    return false;
}

// Not if its last line has an angle bracket: that may be the closing tag, misspelt.
static bool may_lack_closing_tag(const CallReader *r) {
    const RawValue *value = &r->call.value;
    if (value->quotes_tags) return false;

    const char *text = r->written.data;
    size_t at = value->end;
    while (at > value->start && isspace((uint8_t)text[at - 1])) at--;
    for (; at > value->start && text[at - 1] != '\n'; at--)
        if (text[at - 1] == '<' || text[at - 1] == '>') return false;
    return true;
}

static bool read_in_value(CallReader *r, Lexeme lexeme) {
    RawValue *value = &r->call.value;
    if (lexeme == ENDED || lexeme == CUT) return give_up(r);

    // The padding at each end is the syntax's own.
    if (is_padding(r) && r->at == value->start && value->is_tight) {
        value->start = value->n_added = r->end;
        value->is_tight = false;
        return true;
    }

    // A grammar keeps the closing tag out of a value, and lets all others in.
    if (lexeme == VALUE_CLOSE && !value->depth) return hold_ender(r, lexeme, PAST_VALUE_CLOSE);
    if (lexeme != PLAIN && !r->rules.exact) {
        if (lexeme == KEY_TAG) return hold_ender(r, lexeme, PAST_KEY);
        if (lexeme == BODY_CLOSE || lexeme == CLOSE) {
            hold_ender(r, lexeme, lexeme == CLOSE ? PAST_CLOSE : PAST_BODY_CLOSE);
            if (!may_lack_closing_tag(r)) resume_value(r);
            return true;
        }
        if (lexeme == VALUE_CLOSE) value->depth--;
        value->quotes_tags = true;
    }
    add_to_value(r, is_padding(r) ? r->at : r->end);
    return true;
}

// A key inside a value begins the next value, or a quoted pair, or is only mentioned.
static bool read_past_key(CallReader *r) {
    RawValue *value = &r->call.value;
    Extent tag = value->ender_text;
    Slice key = key_in_tag(r, tag);
    bool is_own = slice_is(key, r->arguments.name.data);
    bool may_be_next = value->ender_stands && !is_own && arguments_lack(&r->arguments, key);

    bool is_laid_out = value->is_tight ? !is_byte(r, " ") : is_padding(r);
    if (may_be_next && is_laid_out && may_lack_closing_tag(r)) {
        end_value(r, IN_PAIRS);
        if (r->state == IN_PAIRS) begin_value(r, tag);
        return false;
    }

    bool is_mentioned = !may_be_next && is_byte(r, " `.,;:)\"'");
    if (!is_mentioned) value->depth++;
    return resume_value(r);
}

static bool read_past_value_close(CallReader *r, Lexeme lexeme) {
    RawValue *value = &r->call.value;
    if (r->rules.exact) return end_value(r, IN_PAIRS);
    if (is_space(r)) return true;

    // The tag is doubled, unless the first stands in the middle of a line or would be the whole value.
    if (lexeme == VALUE_CLOSE && value->ender_stands)
        return value->end > value->start && !r->call.was_mended ? true : give_up(r);

    if (lexeme == VALUE_OPEN) return give_up(r);  // the next value has lost its key
    if (lexeme == BODY_CLOSE) {
        r->state = PAST_BODY_CLOSE;
        return true;
    }
    if (lexeme == CLOSE) {
        r->state = PAST_BODY_CLOSE;
        return false;
    }

    // Two tags side by side in the middle of a line are a quotation.
    if (lexeme == KEY_TAG && (value->ender_stands || r->starts_line)) return end_value(r, IN_PAIRS);
    return resume_value(r);
}

// A value that quotes its closing tag at the start of a line looks just like one that is followed by a value
// which has lost its key. Only the schema can tell.
static bool may_have_lost_key(CallReader *r) {
    Extent stray = r->call.stray;
    return stray.start && arguments_may_lack(&r->arguments, text_of(r, stray.start, stray.end));
}

// Only a well-formed ending is believed at once. Any other must be the last thing before the next call.
static bool read_past_body_close(CallReader *r, Lexeme lexeme) {
    RawValue *value = &r->call.value;
    bool is_well_formed = value->ender == VALUE_CLOSE && (value->ender_stands || r->starts_line);
    if (is_space(r) || lexeme == BODY_CLOSE) return true;

    if (lexeme == CLOSE && !is_well_formed) {
        r->state = PAST_CLOSE;
        return true;
    }
    bool ends_body = lexeme == CLOSE || lexeme == OPEN || lexeme == NAME_TAG || lexeme == ENDED;
    if (is_well_formed ? ends_body || lexeme == CUT : lexeme == ENDED) return end_value(r, AFTER_BODY);
    if (r->call.opening == UNMARKED) return give_up(r);
    if (!is_well_formed) return resume_value(r);

    value->prose = r->at;
    r->state = PAST_PROSE;
    return false;
}

// Text stands in place of the closing marker. Any tag in it shows that the value is still going on.
static bool read_past_prose(CallReader *r, Lexeme lexeme) {
    if (lexeme == PLAIN) return true;
    if (lexeme != ENDED) return resume_value(r);

    end_value(r, AFTER_BODY);
    if (r->state == AFTER_BODY && !may_have_lost_key(r)) {
        hand_over(r);
        if (r->state == IN_TEXT) say_text(r, r->call.value.prose, r->at);
    }
    return false;
}

static bool read_past_close(CallReader *r, Lexeme lexeme) {
    if (is_space(r) || lexeme == CLOSE) return true;
    return lexeme == ENDED || lexeme == OPEN ? end_value(r, AFTER_BODY) : resume_value(r);
}

// Between the pairs, a tag that is doubled does no harm. Any text may be what is left of an argument.
static bool read_in_pairs(CallReader *r, Lexeme lexeme) {
    if (lexeme == KEY_TAG) {
        begin_value(r, (Extent){r->at, r->end});
        return true;
    }
    if (lexeme == BODY_CLOSE || lexeme == CLOSE) {
        r->state = AFTER_BODY;
        return lexeme == BODY_CLOSE;
    }
    bool is_doubled = lexeme == VALUE_CLOSE || (lexeme == NAME_TAG && slice_is(name_in_tag(r), r->call.name));
    return is_space(r) || is_doubled ? true : give_up(r);
}

// ---- 6. Around a body -------------------------------------------------------

static bool row_fits(const CallSyntax *row, CallBody body, bool is_bare) {
    return row->body == body && is_bare == is_bare_call(row);
}

// The model's own row, or failing that the first that fits.
static const CallSyntax *find_row(const CallReader *r, CallBody body, bool is_bare) {
    const CallSyntax *row = r->own;
    for (int i = 0; !row_fits(row, body, is_bare); i++) row = &syntaxes[i].calls;
    return row;
}

// Models put a body in a code fence, or several in a list.
static bool is_filler_before(CallReader *r) {
    bool in_fence_line = r->call.is_fenced && !r->starts_line;
    if (is_byte(r, "`")) r->call.is_fenced = true;
    if (is_byte(r, "[")) r->call.is_listed = true;
    return is_space(r) || is_byte(r, "`[") || (in_fence_line && is_byte(r, "jsonxml"));
}

static bool read_before_body(CallReader *r, Lexeme lexeme) {
    Call *call = &r->call;
    bool is_bare = call->opening == BARE;
    if (lexeme == OPEN && !is_bare) return true;
    if (is_filler_before(r)) return true;

    if (is_byte(r, "{")) {
        call->syntax = find_row(r, NAME_IN_JSON, is_bare);
        call->member_depth = 1;
        r->json.length = r->early.length = 0;
        r->state = IN_JSON;
        return false;
    }
    if (has_name_by_itself(r->own)) {
        call->syntax = r->own;
        call->head = r->at;
        r->state = IN_NAME;
        return false;
    }
    if (lexeme != NAME_TAG || is_bare) return give_up(r);

    call->syntax = r->pairs;
    if (name_call(r, name_in_tag(r))) {
        r->state = IN_PAIRS;
    } else {
        give_up(r);
        say_text(r, r->at, r->end);
    }
    return true;
}

// Is the body a call, now that this follows it?
static bool is_confirmed(const CallReader *r, Lexeme lexeme) {
    const Call *call = &r->call;
    if (lexeme == CLOSE) return true;

    // With neither marker, JSON is an answer. Tags are an example, unless they stand apart and nothing
    // follows.
    if (call->opening == UNMARKED)
        return call->syntax == r->pairs && call->starts_line && (lexeme == ENDED || lexeme == NAME_TAG);
    if (lexeme != PLAIN || is_byte(r, "{")) return lexeme != KEY_TAG && lexeme != VALUE_CLOSE;

    // Prose may follow. But these show a body that ended too soon, by a brace or a quote too many.
    bool goes_on = call->has_comma_after || is_byte(r, "\"'):\\");
    return !goes_on && !(call->opening == BARE && call->is_fenced);
}

static bool read_after_body(CallReader *r, Lexeme lexeme) {
    if (is_byte(r, ",")) r->call.has_comma_after = true;
    bool is_filler = is_byte(r, ",;]}`") && r->call.opening != UNMARKED;
    if (is_space(r) || is_filler || lexeme == BODY_CLOSE) return true;
    if (!is_confirmed(r, lexeme) || may_have_lost_key(r)) return give_up(r);

    // Several bodies may share one pair of markers.
    hand_over(r);
    if (r->state == IN_TEXT && (lexeme == NAME_TAG || is_byte(r, "{"))) begin_call(r, r->call.opening);
    return lexeme == CLOSE;
}

// A grammar begins at the marker, so a call without one would escape it. Only Qwen's is known to get lost.
static bool looks_for_unmarked(const CallReader *r) {
    if (r->rules.exact || r->own->is_reserved) return false;
    return r->rules.tools->child && !r->in_fence && !r->follows_failure;
}

static bool read_in_text(CallReader *r, Lexeme lexeme) {
    if (lexeme == OPEN) {
        begin_call(r, MARKED);
        return true;
    }
    if ((lexeme == NAME_TAG || is_byte(r, "{")) && looks_for_unmarked(r)) {
        begin_call(r, UNMARKED);
        return false;
    }

    // The newlines after a call are only its frame, and so is a doubled marker.
    if (r->follows_call && (is_byte(r, "\n") || lexeme == CLOSE)) return true;
    r->follows_call = false;
    if (lexeme == CLOSE) r->follows_failure = false;
    say_text(r, r->at, r->end);
    return true;
}

// ---- 7. Lexemes -------------------------------------------------------------

static bool read_in_state(CallReader *r, Lexeme lexeme) {
    switch (r->state) {
    case IN_TEXT: return read_in_text(r, lexeme);
    case BEFORE_BODY: return read_before_body(r, lexeme);
    case IN_JSON:
    case IN_ARGUMENTS: return read_in_json(r, lexeme);
    case IN_NAME: return read_in_name(r, lexeme);
    case IN_OBJECT: return read_in_object(r, lexeme);
    case IN_PAIRS: return read_in_pairs(r, lexeme);
    case BEFORE_VALUE_OPEN: return read_before_value_open(r, lexeme);
    case IN_VALUE: return read_in_value(r, lexeme);
    case PAST_KEY: return read_past_key(r);
    case PAST_VALUE_CLOSE: return read_past_value_close(r, lexeme);
    case PAST_BODY_CLOSE: return read_past_body_close(r, lexeme);
    case PAST_CLOSE: return read_past_close(r, lexeme);
    case PAST_PROSE: return read_past_prose(r, lexeme);
    case AFTER_BODY: return read_after_body(r, lexeme);
    default: return true;
    }
}

// Reads the text up to `end` as one lexeme.
static void read_lexeme(CallReader *r, Lexeme lexeme, size_t end) {
    r->end = end;
    while (!read_in_state(r, lexeme)) continue;
    if (is_too_long_to_hold(r)) send_call_so_far(r);

    r->starts_line = is_byte(r, "\n") || (r->starts_line && is_space(r));
    r->at = end;
}

// Is the text this tag, or the start of it?
static Lexeme match_tag(const CallReader *r, Slice text, const TagForm *tag) {
    size_t n_open = strlen(tag->open);
    size_t n_close = strlen(tag->close);
    const char *end = text.data + text.length;
    if (memcmp(text.data, tag->open, MIN(text.length, n_open)) != 0) return PLAIN;
    if (text.length >= n_open + n_close && !memcmp(end - n_close, tag->close, n_close)) return tag->lexeme;

    // Its word holds no newline and no bracket. But a bracket may begin its close, as in </arg_key>.
    const char *bracket = r->written.data + r->bracket;
    if (bracket > text.data) return strncmp(bracket, tag->close, end - bracket) ? PLAIN : PART_OF_TAG;
    return end[-1] == '\n' ? PLAIN : PART_OF_TAG;
}

// Are the markers around a call no tokens of this model's? Then they are tags like the others.
static bool has_spelt_markers(const CallReader *r) {
    const int *ids = r->rules.ids;
    return r->own->is_reserved && ids[OPENING_MARKER] < 0 && ids[LIST_OPENING_MARKER] < 0;
}

static bool is_looked_for(const CallReader *r, Lexeme tag) {
    if (r->state == IN_JSON || r->state == IN_ARGUMENTS || r->state == IN_OBJECT) return false;
    if ((tag == OPEN || tag == CLOSE) && has_spelt_markers(r)) return true;
    if (tag == OPEN) return false;

    // In a marked call, ordinary tokens may spell the closing marker.
    if (r->state != IN_TEXT) return tag != CLOSE || r->call.opening == MARKED;

    // In text only a name can matter, or the tags of a failed call, which must be hidden.
    return (tag == NAME_TAG && looks_for_unmarked(r)) || (r->follows_failure && r->hides_markup);
}

// What the unread text is, up to `end`.
static Lexeme find_tag(CallReader *r, size_t end) {
    Slice text = text_of(r, r->at, end);
    if (text.data[0] != '<') return PLAIN;

    Lexeme found = PLAIN;
    for (int i = 0; i < r->tags.count; i++) {
        const TagForm *tag = &r->tags.items[i];
        Lexeme match = is_looked_for(r, tag->lexeme) ? match_tag(r, text, tag) : PLAIN;
        if (match == PART_OF_TAG) found = match;
        if (match != tag->lexeme) continue;

        hide(r, r->at, r->at + strlen(tag->open), match == OPEN || match == CLOSE ? LEFT_OUT : ' ');
        hide(r, end - strlen(tag->close), end, ' ');
        return match;
    }
    return found;
}

// What may be the start of a tag is left unread until the byte that decides it.
static void read_byte(CallReader *r, char byte) {
    if (byte == '<') r->bracket = r->written.length;
    text_put_char(&r->written, byte);
    size_t end = r->written.length;

    // If it was none, one may still begin at its last bracket.
    Lexeme lexeme = find_tag(r, end);
    while (lexeme == PLAIN && end - r->at > 1) {
        read_lexeme(r, PLAIN, r->bracket > r->at ? r->bracket : end - 1);
        lexeme = find_tag(r, end);
    }
    if (lexeme != PART_OF_TAG) read_lexeme(r, lexeme, end);
}

// A marker or the end. No tag goes on through one.
static void read_whole(CallReader *r, Lexeme lexeme, Slice bytes) {
    if (r->at < r->written.length) read_lexeme(r, PLAIN, r->written.length);
    text_add(&r->written, bytes.data, bytes.length);
    read_lexeme(r, lexeme, r->written.length);
}

static void add_tag(CallReader *r, Lexeme lexeme, const char *open, const char *close) {
    if (open) PUSH(&r->tags, (TagForm){lexeme, open, or_empty(close)});
}

static void list_tags(CallReader *r) {
    // A model whose markers are Qwen's may slip into Qwen's tags. The others keep to their own.
    const CallSyntax *row = r->own->is_reserved ? r->own : find_row(r, NAME_THEN_PAIRS, false);
    add_tag(r, OPEN, row->open, NULL);
    add_tag(r, OPEN, row->list_open, NULL);
    add_tag(r, CLOSE, row->close, NULL);
    add_tag(r, CLOSE, row->list_close, NULL);
    if (row->body != NAME_THEN_PAIRS) return;

    r->pairs = row;
    add_tag(r, NAME_TAG, row->name_open, row->name_close);
    add_tag(r, KEY_TAG, row->key_open, row->key_close);
    if (row->json_key_close) add_tag(r, KEY_TAG, row->key_open, row->json_key_close);
    add_tag(r, VALUE_OPEN, row->value_open, NULL);
    add_tag(r, VALUE_CLOSE, row->value_close, NULL);
    add_tag(r, BODY_CLOSE, row->body_close, NULL);
}

// The header has opened the call. If the body is only the arguments, it has named it too.
static void begin_message(CallReader *r, Slice tool) {
    begin_call(r, MARKED);
    if (r->own->body != NAME_THEN_JSON) return;
    r->call.syntax = r->own;
    r->state = name_call(r, tool) ? IN_OBJECT : IN_TEXT;
}

CallReader *calls_open(const CallRules *rules) {
    CallReader *r = allocate(1, sizeof *r);
    r->rules = *rules;
    r->own = &rules->own->calls;
    r->hides_markup = r->own->is_reserved && !rules->in_thought;
    r->starts_line = true;
    list_tags(r);

    if (rules->bare) begin_call(r, BARE);
    if (rules->tool) begin_message(r, *rules->tool);
    return r;
}

// The markers around a list of calls are read as if those around a call were doubled.
static Lexeme lexeme_of(Marker marker) {
    if (marker == OPENING_MARKER || marker == LIST_OPENING_MARKER) return OPEN;
    if (marker == CLOSING_MARKER || marker == LIST_CLOSING_MARKER) return CLOSE;
    return marker == QUOTE_MARKER ? QUOTE : PLAIN;
}

void calls_read(CallReader *r, Slice bytes, Marker marker) {
    // If nothing is held, the buffers start anew.
    if (r->state == IN_TEXT && r->at == r->written.length && r->n_taken == r->pieces.count) {
        r->written.length = r->stand_ins.length = r->at = r->bracket = 0;
        r->said.length = r->bytes_taken = 0;
        r->pieces.count = r->n_taken = 0;
    }

    // In the text of a failed call, a space keeps apart the words that a marker did.
    Lexeme lexeme = lexeme_of(marker);
    for (size_t i = 0; r->hides_markup && i < bytes.length; i++) text_put_char(&r->stand_ins, AS_WRITTEN);
    if (marker != NO_MARKER) {
        bool is_in_call = r->state != IN_TEXT || r->follows_failure;
        bool separates = is_in_call && lexeme != OPEN && lexeme != CLOSE;
        hide(r, r->written.length, r->written.length + bytes.length, separates ? ' ' : LEFT_OUT);
    }

    if (lexeme != PLAIN) {
        read_whole(r, lexeme, bytes);
    } else {
        for (size_t i = 0; i < bytes.length; i++) read_byte(r, bytes.data[i]);
    }
}

void calls_end(CallReader *r, bool was_cut) {
    // A call that is cut inside a tag must not show half of it.
    if (r->state != IN_TEXT || r->follows_failure) hide(r, r->at, r->written.length, LEFT_OUT);
    read_whole(r, was_cut ? CUT : ENDED, slice_of(""));
}

void calls_close(CallReader *r) {
    if (!r) return;
    Text *texts[] = {&r->written, &r->stand_ins, &r->json, &r->early, &r->said};
    for (size_t i = 0; i < COUNT(texts); i++) text_free(texts[i]);
    arguments_free(&r->arguments);
    free(r->tags.items);
    free(r->pieces.items);
    free(r);
}
