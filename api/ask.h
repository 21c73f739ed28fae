/* ask.h: a request as a typed struct, and its reply as it runs. Nothing here knows of HTTP.
 *
 *   a wire format, or the terminal
 *        |  fills in what it spells in its own way
 *        v
 *       Ask  <-- ask_read      the rest, from the fields of chat completions and the server's defaults
 *        |
 *        |  ask_prepare        the template, the tokenizer, the grammar
 *        v
 *      Reply --> reply_next    the engine's events, counted and logged
 *
 * Once ask_read has returned, nothing looks at the request's JSON again. */
#ifndef PONDER_ASK_H
#define PONDER_ASK_H

#include "api/chat.h"

typedef struct {  // a loaded model, and the flags that bear on every request to it
    Engine *engine;
    Chat *chat;
    const char *name, *root;  // of the model: for clients, and as the user gave it
    const cJSON *defaults;    // for the fields that a request leaves out
    bool force_usage, default_usage, tokenizer_info;
    int log_level;      // 0 nothing, 1 a line for each request, 2 also its text, cut short, 3 all of its text
    double keep_alive;  // seconds of silence after which a stream gets a sign of life; 0 for never
} Service;

// ---- thinking.c: whether the model is to think, and how much ----

typedef struct {
    // For the template.
    ThinkingMode mode;
    Effort effort;
    // For the stream.
    int budget;  // in tokens; -1 for no limit
    bool is_off;
} Thinking;

// `defaults` are the server's fields. `chat` is NULL for a prompt that no template writes.
Thinking thinking_read(const cJSON *fields, const cJSON *defaults, const Chat *chat, Problem *p);
bool is_thinking_field(const char *name);
bool check_budget_message(const Engine *engine, Slice message, Problem *p);

// ---- ask.c: the request ----

typedef struct {  // what a wire format calls one of the fields of chat completions
    const char *chat, *own;
    bool is_alias;  // only the name differs, so ask_read takes the value from there. A dot reaches inside
} FieldName;

typedef struct {
    enum { CALLING_UNSAID, CALLING_NONE, CALLING_AUTO, CALLING_REQUIRED } mode;
    const char *name;  // of the one tool that must be called, or NULL
    bool single;       // no parallel calls
} ToolChoice;

typedef enum { ANSWER_UNSAID, ANSWER_TEXT, ANSWER_JSON, ANSWER_CHOICE, ANSWER_REGEX } AnswerForm;

typedef struct {  // what the client is told besides the answer, and when
    bool stream;
    bool include_usage, continuous_usage;  // a stream gives the counts at its end; in every chunk
    bool hide_reasoning, hold_reasoning;   // the thought is never sent; it is sent in one piece
    bool echo;                             // the prompt is repeated before the reply
    bool token_ids, ids_as_tokens;         // ids are listed; they stand for the tokens' text in logprobs
    bool logprobs, prompt_logprobs;
} Report;

enum { MAX_TOOLS = 1024 };

// It starts as zeros, which mean "unsaid", but for its first few members.
typedef struct {
    const Service *service;
    const FieldName *names;  // ends with a row of zeros; NULL if the format uses chat's names
    bool is_chat;            // the prompt is a conversation, which the template writes out
    bool one_choice;         // the format has room for one reply, whatever `n` says
    bool unlimited;          // a bare prompt's reply is not cut at OpenAI's default of 16 tokens
    bool only_tokens;        // the prompt is counted or listed, and not run, so it need not fit the context

    // The prompt: a conversation, or else any number of texts and lists of ids.
    Conversation conversation;
    ARRAY(Tokens) prompts;
    ARRAY(Slice) texts;   // of each prompt, if it came as text; else its data is NULL
    bool add_special;     // the tokenizer puts its BOS before those texts
    int truncate_to;      // keep so many of a prompt's last tokens; -1 for as many as fit; 0 for all
    bool truncate_right;  // keep its first tokens instead

    // The reply.
    Thinking thinking;
    cJSON *later_effort;      // one that the conversation sets on its way, which beats the request's; or NULL
    const cJSON *tools;       // a list of functions in the form of chat completions, or NULL
    const cJSON *head_tools;  // those that the template shows, if the conversation tells of the rest; or NULL
    ToolChoice tool_choice;
    AnswerForm form;
    const cJSON *schema;     // of an ANSWER_JSON, NULL if any object will do; or the choices, or the regex
    bool loose_schema;       // it came with "strict": false, so it is never refused
    const char *form_field;  // the field that asked for the form, if that is not response_format
    Request request;  // the sampling and the rules, and after ask_prepare all else that the engine needs
    Report report;

    // The memory that those point into.
    struct Grammar *grammar;  // of the request's constraint, or NULL
    const struct Words *words;
    ARRAY(Slice) stops;
    Tokens stop_ids;
    ARRAY(Candidate) biases;
    ARRAY(Text) strings;
    ARRAY(cJSON *) trees;
} Ask;

// Returns the tree, which then lives as long as the Ask.
static inline cJSON *ask_keep(Ask *ask, cJSON *tree) {
    PUSH(&ask->trees, tree);
    return tree;
}

// Likewise, the true bytes of a string from a tree.
static inline Slice ask_keep_bytes(Ask *ask, const char *string) {
    Text text = {0};
    json_bytes(&text, string);
    PUSH(&ask->strings, text);
    return text_slice(&text);
}

// Each adds one prompt. The text must outlive the Ask.
Tokens *ask_add_ids(Ask *ask);  // an empty list, for the caller to fill
void ask_add_text(Ask *ask, Slice text, bool add_special);

bool ask_encode(Ask *ask, Problem *p);         // completes ask->prompts
bool ask_prepare(Ask *ask, Problem *p);        // does that, and completes ask->request
void ask_respell(const Ask *ask, Problem *p);  // puts a problem in the format's own words
void ask_free(Ask *ask);

// ---- options.c: the fields that every format shares ----

// Fills in all that is still unsaid. `body` must outlive the Ask; if it is NULL, there are only the defaults.
bool ask_read(Ask *ask, const cJSON *body, Problem *p);

// The two parts of that which a prompt with no reply needs. The second needs ask->thinking, and no service.
const cJSON *ask_gather_fields(Ask *ask, const cJSON *body);
void ask_read_conversation(Ask *ask, const cJSON *fields, Problem *p);

// ---- structured.c: answers that must fit a grammar ----

bool ask_read_outputs(Ask *ask, const cJSON *fields, Problem *p);  // vLLM's fields. True if they set the form
bool ask_constrain(Ask *ask, Problem *p);  // gives the request a Constraint, if it needs one

// ---- reply.c: the request as it runs ----

enum { ID_SIZE = 25 };  // 24 hex digits and a NUL

typedef struct {
    double first, latest;  // when one choice's tokens came, by clock_seconds; 0 before the first
} TokenTimes;

// It starts as zeros, but for the two members that say how to log it.
typedef struct {
    int log_level;      // as in Service
    const char *label;  // of its line in the log

    Job *job;
    char id[ID_SIZE];
    int64_t created;  // Unix time
    int n_choices, choices_per_prompt;

    // Of the choices that have finished.
    int n_whole;    // those that came to a proper end
    Usage usage;    // each prompt counts once
    Finish finish;  // of the latest

    double submitted, first_token;  // by clock_seconds
    TokenTimes *times;              // (n_choices)
    Text transcript;                // for the log
} Reply;

bool reply_start(Reply *reply, const Ask *ask, Problem *p);  // the Ask is prepared, and outlives the reply
// NULL at the end; or early, if the reply was abandoned or has failed. Then `p` says why it failed.
const Event *reply_next(Reply *reply, Problem *p);
void reply_drain(Reply *reply);            // counts the remaining events, which nobody will hear
bool reply_succeeded(const Reply *reply);  // every choice came to a proper end
void reply_log(const Reply *reply, const char *what, const cJSON *value);
void reply_end(Reply *reply);  // started or not
void random_id(char out[ID_SIZE]);

// ---- metrics.c: what replies add to the histograms ----

void metrics_count_token(double wait, bool is_first);
void metrics_count_finish(const Event *finish, double submitted, double first_token);

#endif
