/* api.h: the map of api/, and what server.c needs of it. Each way in fills one Ask, and turns the events of
 * one Reply back into its own words.
 *
 * The request, with no HTTP in it (ask.h):
 *   ask.c         the typed request, and how it becomes the engine's
 *   options.c     the fields that every format shares, and the server's defaults for them
 *   thinking.c    switches, efforts and budgets, in all their spellings
 *   structured.c  a schema or a forced tool call -> a Constraint
 *   words.c       the vocabulary, as its grammars see it (words.h)
 *   reply.c       submit, wait, count, log
 *   chat.c        a conversation -> a prompt, by the model's own template (chat.h)
 *   parts.c       pictures, files and records in a message -> text, or a note (parts.h)
 *
 * The routes (this header):
 *   relay.c       a reply's events, at the pace of an HTTP client
 *   openai.c      /v1/chat/completions, /v1/completions, /v1/models
 *   responses.c   /v1/responses, whose request responses_request.c reads
 *   anthropic.c   /v1/messages, whose request anthropic_request.c reads
 *   blocks.c      what those two share: building a conversation, and cutting a reply into blocks (blocks.h)
 *   toolbox.c     and their tools, which come and go in mid-conversation (toolbox.h)
 *   tokens.c      /tokenize, /detokenize, /tokenizer_info, and what /render answers
 *   metrics.c     /metrics
 *   page.c        /, the chat page of page.html
 *   writing.h     how they write JSON
 *
 * The engine's own way in, for these and for any program (ponder.h):
 *   library.c     opening an engine, and submitting a request
 *   mailbox.c     jobs to the engine's thread, and events back
 *   events.c      the queue in which those wait
 *   guest.c       a constraint that a program brings (guest.h)
 *
 * The command line is in commands.h. */
#ifndef PONDER_API_H
#define PONDER_API_H

#include "api/ask.h"

// ---- One exchange with a client ----

// A handler reads `body` and writes `out`, or sets `problem`. The server sends whatever it finds on return.
typedef struct Exchange Exchange;
struct Exchange {
    const Service *service;
    const char *path;  // as its route spells it
    cJSON *body;
    Text out;
    const char *content_type;  // JSON, unless the handler says otherwise
    Problem problem;
    bool abandoned;  // the client left, or half left, and `out` is no whole reply
    bool streaming;  // `out` holds server-sent events, and may be flushed
    int n_events;    // so far, in a format that numbers them

    // Sends `out`, and returns whether the client has taken it all. What it has not is kept for the next
    // call. After one that may wait, false means that the client is gone. The first one commits to a 200.
    // A whole reply may go in parts too, if it is large.
    bool (*flush)(Exchange *x, bool may_wait);
    bool (*left)(void *exchange);  // has the client gone? Any thread may ask
};

typedef void Handler(Exchange *x);
typedef void ErrorWriter(Exchange *x,
                         bool in_stream);  // adds x->problem to x->out, and allocates nothing else

Handler serve_chat_completion, serve_completion, serve_models, serve_health, serve_version;
Handler serve_responses, serve_messages, serve_count_tokens;
Handler serve_tokenize, serve_detokenize, serve_tokenizer_info;
Handler serve_metrics, serve_page;
ErrorWriter write_openai_error, write_responses_error, write_anthropic_error;
void put_openai_error(Text *out, const Problem *p);  // the member "error"

// ---- relay.c ----

typedef struct {  // an exchange that runs the model
    Exchange *x;
    Ask ask;
    Reply reply;
    double written;  // when the client last heard anything
    bool is_behind;  // the last flush left bytes unsent

    // Writes what an event brings. Either the connection's thread calls it or the engine's, never both at
    // once.
    void (*write_event)(void *format, const Event *e);
    // Writes an event that says only that the stream is alive. NULL if the format has none.
    void (*keep_alive)(void *format);
    void *format;
} Relay;

// Reads what the Ask still lacks, and submits it. False if the exchange is over: refused, or only rendered.
bool relay_start(Relay *relay);
void relay_run(Relay *relay);  // gives write_event each event, until the reply ends or breaks off
void relay_end(Relay *relay);  // started or not

// ---- tokens.c ----

void write_token(Text *out, const Tokenizer *t, int id, bool as_id);  // as a JSON string
// These two write a JSON list, of ids or of strings. `name` is as in writing.h.
void write_ids(Text *out, const char *name, const Tokens *ids);
void write_tokens(Text *out, const char *name, const Tokenizer *t, const Tokens *ids);
void write_rendered(Text *out, const Ask *ask);  // the ids of its prompts
void decode_ids(Text *out, const Tokenizer *t, const Tokens *ids,
                int first);  // the text of those from `first` on

// ---- server.c ----

typedef struct {
    const char *host, *api_key;
    int port;
    const cJSON *origins;  // web pages that may call the server; "*" is any
    double timeout;        // seconds that a client may stall, in sending or in reading
    int max_connections;
} ServerOptions;

int server_bind(const ServerOptions *options, Error *error);  // a socket, or -1
// Serves until SIGINT or SIGTERM.
bool server_run(int listener, const ServerOptions *options, const Service *service, Error *error);

#endif
