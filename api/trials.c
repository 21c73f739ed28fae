/* trials.c: finds out what a chat template can show, by rendering small conversations with it.
 *
 * This runs once, when the template is loaded. Nothing is concluded from the model's name: people tune one
 * family with another's template, and edit templates by hand.
 *
 *   1. Thinking              which row of the table of syntaxes has its thoughts, and how they are framed
 *   2. Calls                 which row has its calls
 *   3. The end of a turn     the token after a reply
 *   4. All the trials */
#include <stdio.h>
#include <stdlib.h>

#include "api/trial.h"

// ---- 1. Thinking ------------------------------------------------------------

// Does the template put this row's header before a reply? Or else, does it speak of the row's markers?
static bool uses_thoughts_of(const Chat *chat, const Syntax *row) {
    const char *source = chat->source.data;
    if (!syntax_has_headers(row))
        return strstr(source, row->thought.open) || strstr(source, row->thought.close);

    Text prompt = trial_prompt(chat, "UAU", "{}");
    bool has_header = strstr(text_slice(&prompt).data, row->headers.answers[0]) != NULL;
    text_free(&prompt);
    return has_header;
}

// A tokenizer may have the markers of several rows, and then the template decides. If that names none, a pair
// of markers can do no harm, whereas a reply that is read for headers must have them.
static const Syntax *find_thought_row(const Chat *chat) {
    const Syntax *unnamed = NULL;
    for (const Syntax *row = syntaxes; row < syntaxes + N_SYNTAXES; row++) {
        if (!can_mark_thoughts(row, chat->tokenizer)) continue;
        if (uses_thoughts_of(chat, row)) return row;
        if (!unnamed && !syntax_has_headers(row)) unnamed = row;
    }
    return unnamed ? unnamed : &syntaxes[JSON_IN_TAGS];
}

static void set_frame(char frame[MAX_THOUGHT_FRAME], const char *text, size_t length) {
    snprintf(frame, MAX_THOUGHT_FRAME, "%.*s", (int)MIN(length, MAX_THOUGHT_FRAME - 1), text);
}

// If `at` is at this word, copies the white space after it into `frame`, and gives the place after both.
// Otherwise, and for NULL, it gives NULL.
static const char *read_word(char frame[MAX_THOUGHT_FRAME], const char *at, const char *word) {
    if (!at || !starts_with(at, word)) return NULL;
    at += strlen(word);
    size_t length = strspn(at, " \n");
    set_frame(frame, at, length);
    return at + length;
}

// The first `tag` after the user's words.
static const char *find_in_reply(const Text *prompt, const char *tag) {
    const char *question = strstr(text_slice(prompt).data, "trial0x");
    return question ? strstr(question, tag) : NULL;
}

// Each of the next three reads the white space around a thought from one kind of evidence, if there is any.

static bool read_past_thought(ThoughtSyntax *syntax, const Text *prompt) {
    ThoughtSyntax found = *syntax;
    const char *at = find_in_reply(prompt, syntax->open);
    at = read_word(found.after_open, at, syntax->open);
    at = read_word(found.before_close, at, "trial1x");
    at = read_word(found.after_close, at, syntax->close);
    if (at) *syntax = found;
    return at != NULL;
}

// An empty thought, or a closing tag alone, switches thinking off. Each tag gets half of what is between
// them.
static bool read_empty_thought(ThoughtSyntax *syntax, const Text *prompt) {
    if (!read_word(syntax->after_close, find_in_reply(prompt, syntax->close), syntax->close)) return false;

    char inside[MAX_THOUGHT_FRAME] = "";
    read_word(inside, find_in_reply(prompt, syntax->open), syntax->open);
    size_t half = strlen(inside) / 2;
    set_frame(syntax->after_open, inside, half);
    set_frame(syntax->before_close, inside + half, strlen(inside) - half);
    return true;
}

// If no white space follows an opening tag, the thought is taken to end as it begins.
static void read_opening_tag(ThoughtSyntax *syntax, const Text *prompt) {
    char after[MAX_THOUGHT_FRAME];
    if (read_word(after, find_in_reply(prompt, syntax->open), syntax->open) && !*after)
        *syntax =
            (ThoughtSyntax){.open = syntax->open, .close = syntax->close, .is_reserved = syntax->is_reserved};
}

// The best evidence comes first. With none, the row's usual white space stays.
static void find_thought_frame(Chat *chat) {
    // A label or a header is more than white space, and is the same in its whole family.
    if (chat->habits.syntax.thought.label || syntax_has_headers(&chat->habits.syntax)) return;

    Text past = trial_prompt(chat, "UW", "{" SWITCHED("true") ",\"add_generation_prompt\":false}");
    Text off = trial_prompt(chat, "U", "{" SWITCHED("false") "}");
    Text on = trial_prompt(chat, "U", "{" SWITCHED("true") "}");

    ThoughtSyntax *syntax = &chat->habits.syntax.thought;
    bool is_found = read_past_thought(syntax, &past);
    if (!is_found) is_found = read_empty_thought(syntax, &off);
    if (!is_found) read_opening_tag(syntax, &on);

    text_free(&past);
    text_free(&off);
    text_free(&on);
}

// ---- 2. Calls ---------------------------------------------------------------
// A template writes a past call as its model writes a new one. So the right row is the one by which stream.c
// reads that call back.

static Tokens render_ids(const Chat *chat, const char *letters) {
    Text prompt = trial_prompt(chat, letters, "{" ONE_TOOL "}");
    Tokens ids = {0};
    if (!tokenizer_encode(&ids, chat->tokenizer, text_slice(&prompt), false, &(Error){0})) ids.count = 0;
    text_free(&prompt);
    return ids;
}

// Are these events the trial's call? Its words are the name, and the value of its one argument.
static bool is_trial_call(Events *events) {
    Text name = {0};
    Text arguments = {0};
    events_link(events);
    for (int i = 0; i < events->list.count; i++) {
        const Event *e = &events->list.items[i];
        if (e->kind == EVENT_CALL) text_add(&name, e->text.data, e->text.length);
        if (e->kind == EVENT_ARGUMENTS) text_add(&arguments, e->text.data, e->text.length);
    }

    bool is_right = slice_is(text_slice(&name), "trial1x") && strstr(text_slice(&arguments).data, "trial2x");
    text_free(&name);
    text_free(&arguments);
    return is_right;
}

// `whole` is a conversation with one call, and `question` the prompt to which that is the reply.
static bool reads_back(const Chat *chat, const CallSyntax *calls, const Tokens *question,
                       const Tokens *whole) {
    Syntax syntax = chat->habits.syntax;
    syntax.calls = *calls;
    Markers markers = markers_of(&syntax, chat->tokenizer, INT32_MAX);

    // The reply begins where the two differ.
    Tokens prompt = {.items = whole->items};
    while (prompt.count < MIN(question->count, whole->count) &&
           question->items[prompt.count] == whole->items[prompt.count])
        prompt.count++;

    // Feed it to a stream as if the model were writing it, up to the end of the first call.
    cJSON *tools = cJSON_Parse("[{\"function\":{\"name\":\"trial1x\"}}]");
    Rules rules = {.max_tokens = whole->count - prompt.count,
                   .thinking_budget = -1,
                   .separate_reasoning = true,
                   .tools = tools,
                   .bare_calls = is_bare_call(calls),
                   .single_call = true};
    Stream *stream = stream_open(&markers, &rules, &prompt, 0);
    Events events = {0};
    for (int i = prompt.count; i < whole->count; i++) {
        stream_push(&events, stream, whole->items[i]);
        if (events.list.items[events.list.count - 1].kind == EVENT_FINISH) break;
    }

    // The reader forgives a call in another row's form, so ask which row it went by.
    bool is_read = is_trial_call(&events) && stream_call_syntax(stream) == &syntax.calls;
    events_free(&events);
    stream_close(stream);
    cJSON_Delete(tools);
    return is_read;
}

// The reader also forgives white space, in which alone two rows may differ. A grammar must have the right
// one.
static bool has_gap_of(const Text *prompt, const CallSyntax *syntax) {
    if (syntax->body != NAME_THEN_PAIRS) return true;
    Text head = {0};
    text_printf(&head, "trial1x%s%s%s", or_empty(syntax->name_close), or_empty(syntax->gap),
                syntax->key_open);
    bool is_found = strstr(text_slice(prompt).data, head.data) != NULL;
    text_free(&head);
    return is_found;
}

static const Syntax *find_row_that_reads_back(const Chat *chat) {
    Text prompt = trial_prompt(chat, "UCR", "{" ONE_TOOL "}");
    Tokens question = render_ids(chat, "U");
    Tokens whole = render_ids(chat, "UCR");

    // Headed calls go only with their own headers.
    const char *own_end = or_empty(chat->habits.syntax.headers.end);
    const Syntax *found = NULL;
    for (const Syntax *row = syntaxes; row < syntaxes + N_SYNTAXES; row++) {
        if (strcmp(or_empty(row->headers.end), own_end) != 0) continue;
        bool is_better = !found || (!has_gap_of(&prompt, &found->calls) && has_gap_of(&prompt, &row->calls));
        if (is_better && reads_back(chat, &row->calls, &question, &whole)) found = row;
    }

    text_free(&prompt);
    free(question.items);
    free(whole.items);
    return found;
}

// Some templates ignore past calls, as SmolLM3's does, but show how one begins in their instructions for
// tools. Without a marker that could not be told from the list of the tools themselves.
static bool shows_form(const Chat *chat, const Text *prompt, const CallSyntax *syntax) {
    if (!syntax->open || syntax->is_reserved || syntax_has_headers(&chat->habits.syntax)) return false;
    if (tokenizer_find(chat->tokenizer, slice_of(syntax->open)) < 0) return false;

    const char *body = syntax->body == NAME_IN_JSON ? "{\"" : syntax->name_open;
    const char *text = text_slice(prompt).data;
    for (const char *at = strstr(text, syntax->open); at; at = strstr(at, syntax->open)) {
        at += strlen(syntax->open);
        if (starts_with(at + strspn(at, " \n"), body)) return true;
    }
    return false;
}

// The mends must be known, since some templates cannot write a call without them.
static CallSyntax find_call_syntax(const Chat *chat) {
    // A call that a mend had to write says nothing of the template.
    bool writes_calls = !(chat->habits.mends[true] & CALLS_IN_CONTENT);
    const Syntax *found = writes_calls ? find_row_that_reads_back(chat) : NULL;

    Text instructions = trial_prompt(chat, "U", "{" ONE_TOOL "}");
    for (int row = 0; row < N_SYNTAXES && !found; row++)
        if (shows_form(chat, &instructions, &syntaxes[row].calls)) found = &syntaxes[row];
    text_free(&instructions);
    return found ? found->calls : (CallSyntax){.body = NO_CALLS_KNOWN};
}

// ---- 3. The end of a turn ---------------------------------------------------
// A base model that is tuned to chat keeps the EOS of its documents, and often no file names the token that
// it learnt to end a turn with. The template shows it: it is what comes after a reply.

// Reads what follows the trial's reply, but for white space. False if that is no tag.
static bool read_turn_end(Chat *chat, const char *after) {
    Habits *h = &chat->habits;
    after += strspn(after, " \t\n");

    // It is usually an added token.
    Tokens ids = {0};
    tokenizer_encode(&ids, chat->tokenizer, slice_of(after), false, &(Error){0});
    int id = ids.count ? ids.items[0] : -1;
    free(ids.items);
    if (id >= 0 && tokenizer_find(chat->tokenizer, tokenizer_bytes(chat->tokenizer, id)) == id) {
        Markers markers = markers_of(&h->syntax, chat->tokenizer, INT32_MAX);
        if (!is_marker(&markers, id) || marker_of(&markers, id) == LAST_MARKER) h->end_of_turn = id;
        return true;
    }

    // Some people tune with such a tag and never add it to the tokenizer. Then the model spells it out.
    const char *close = starts_with(after, "<|") ? strstr(after, "|>") : NULL;
    if (!close || close + 2 - after >= (int)sizeof h->spelt_end) return false;
    memcpy(h->spelt_end, after, close + 2 - after);
    return true;
}

static bool try_turn_end(Chat *chat, const char *letters) {
    Text prompt = trial_prompt(chat, letters, "{\"add_generation_prompt\":false}");
    const char *reply = strstr(text_slice(&prompt).data, "trial1x");
    bool found = reply && read_turn_end(chat, reply + strlen("trial1x"));
    text_free(&prompt);
    return found;
}

// Some templates close no turn, and their model ends one by opening the user's next.
static void find_end_of_turn(Chat *chat) {
    if (!try_turn_end(chat, "UA")) try_turn_end(chat, "UAU");
}

// ---- 4. All the trials ------------------------------------------------------

void find_habits(Chat *chat) {
    Habits *h = &chat->habits;
    const char *source = chat->source.data;

    // A template that can read parts itself puts nothing between them. For the others, vLLM puts a newline.
    h->part_separator = strstr(source, ".text") || strstr(source, "['text']") ? "" : "\n";

    h->syntax = syntax_without_calls(find_thought_row(chat));
    find_thought_frame(chat);
    find_switches(chat);
    find_mends(chat, false);
    find_mends(chat, true);
    h->syntax.calls = find_call_syntax(chat);
    find_end_of_turn(chat);
    find_tool_mends(chat);
}
