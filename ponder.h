/* ponder.h: the public interface. It is the one header that a program includes, from C or C++.
 *
 * A program opens an engine, turns its text into token ids, submits a request, and reads events until the
 * reply has finished. examples/complete.c does all that in forty lines. Or it opens an assistant and sends it
 * messages, as examples/chat.c does. docs/library.md says how to build either.
 *
 *   1. Text       text <-> token ids
 *   2. Options    how the model is loaded
 *   3. Requests   what to generate
 *   4. Events     what comes back
 *   5. The engine
 *   6. Sessions   the forward pass alone, for a loop of one's own; and traces of it
 *   7. Chat       messages and tools -> a thought, an answer and calls
 *
 * No call ends the process for want of memory. It fails as it would for any other reason, with an error that
 * begins "out of memory", and a reply that has begun ends with FINISH_ERROR.
 *
 * Every call here keeps working in every later release. The structs may gain fields, for which zero will
 * mean what they do today. How it all works is in core.h. */
#ifndef PONDER_H
#define PONDER_H

#include <math.h>

#include "lib/types.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PONDER_VERSION "0.2.0"

// ---- 1. Text ----------------------------------------------------------------

typedef struct Tokenizer Tokenizer;  // read-only once open: any thread may use it

typedef struct {  // a list of token ids that grows. It starts as {0}. Free its items
    int *items;
    int count, room;
} Tokens;

// Appends the ids of UTF-8 text. With add_special, also those that the file puts around a text (a BOS).
PUBLIC bool tokenizer_encode(Tokens *out, const Tokenizer *t, Slice text, bool add_special, Error *error);
// The bytes that an id stands for: perhaps part of a character, and none for an id past the vocabulary.
PUBLIC Slice tokenizer_bytes(const Tokenizer *t, int id);
// The text of some ids, with U+FFFD for bytes that are no UTF-8. Free its data, which is NULL if there
// was no memory for it.
PUBLIC Slice tokenizer_decode(const Tokenizer *t, const int *ids, int count);

// ---- 2. Options -------------------------------------------------------------

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA, DEVICE_PLAIN } Device;
typedef enum { QUANTIZE_NONE, QUANTIZE_FP8, QUANTIZE_INT8, QUANTIZE_INT4 } Quantization;
typedef enum { SPECULATE_NONE, SPECULATE_NGRAM, SPECULATE_MTP, SPECULATE_AUTO } Speculation;

// The command line's flags. A zero asks for the default, except that `speculate` is then off.
typedef struct {
    Device device;
    Quantization quantization;
    Speculation speculate;
    int threads;
    int max_model_len, max_num_seqs, max_num_batched_tokens;
    int max_queue;   // replies that may wait for their turn
    int max_drafts;  // --num-speculative-tokens
    double gpu_memory_utilization;
    int64_t cache_bytes;  // keys, values and recurrent states together
    bool dummy_weights, no_prefix_caching;
    const char *hf_overrides;  // a JSON object, merged into config.json

    // On a GPU only.
    int pipeline_parallel_size;  // the cards that share out the layers
    bool fp8_cache;              // keys and values take one byte each, not two
    bool fp8_prompts;            // long prompts multiply FP8 weights by FP8 activations
    bool enforce_eager;          // no CUDA graphs

    const char *steer;               // FILE or FILE:SCALE, whose vectors are added to the residual stream
    const char *prefix_cache_dir;    // a folder that keeps cached prefixes for the next start,
    int64_t prefix_cache_dir_bytes;  // and its limit

    bool exact_inputs;  // pass over the instruction set that rounds them to BF16, as a session always does

    int64_t request_memory_bytes;  // that all requests may hold together, beside the cache
} Options;

// ---- 3. Requests ------------------------------------------------------------

enum { MAX_STOPS = 32, MAX_STOP_BYTES = 1024, MAX_STOP_IDS = 256, MAX_CHOICES = 1024, MAX_LOGPROBS = 20 };

typedef struct {  // a token, with its logit, logprob or bias
    int id;
    float value;
} Candidate;

typedef struct {
    float temperature, top_p, min_p;  // a temperature of 0 is greedy
    int top_k;                        // 0 is off
    float repetition_penalty, presence_penalty, frequency_penalty;
    uint64_t seed;
    const Candidate *biases;  // added to the logits
    int n_biases;
} Sampling;

// How a reply ends, and how its text is cut up. Most callers set only max_tokens and stops. A reasoning model
// first writes a thought between tags such as <think> and </think>, and then an answer, which may hold calls
// of tools between tags of their own. docs/replies.md has the rules, and each family's tags.
typedef struct {
    int max_tokens, min_tokens;
    int thinking_budget;  // tokens after <think> before the engine cuts the thought short; -1 for no limit
    const Slice *stops;   // strings that end the answer
    const int *stop_ids;
    int n_stops, n_stop_ids;
    bool ignore_eos, include_stop, keep_special;
    bool separate_reasoning;      // false: the thought stays in the content, with its tags
    bool fresh_text;              // the reply is a text of its own, not the rest of the prompt's
    const struct cJSON *tools;    // OpenAI's list of functions; NULL if calls are not to be parsed
    bool bare_calls;              // calls come without tags, as Llama 3 writes them
    bool exact_calls;             // a grammar holds calls to their form, so no misspelt one need be expected
    bool single_call;             // the first call ends the reply
    bool keep_markers;            // a tag that is mere text is sent, even if the tokenizer calls it special
    int answer_reserve;           // cut the thought short while this many of max_tokens remain; 0 for never
    Slice budget_message;         // the last words of a thought that is cut short
    const struct Syntax *syntax;  // how the model spells thoughts and calls; NULL to go by the tokenizer
    const int *end_of_turn;       // an id that counts as one more EOS in this reply, or NULL
} Rules;

typedef struct {  // limits the answer, though not the thinking, to what some grammar allows
    void *grammar;
    void *(*start)(void *grammar);            // gives one choice's state
    const uint64_t *(*allowed)(void *state);  // a bit for each id of the tokenizer
    bool (*accept)(void *state, int id);
    bool (*complete)(void *state);  // the reply may end here
    void (*end)(void *state);
} Constraint;

typedef struct {  // one token's residual stream, at one depth
    int depth;    // the layers that it has been through: from 0, for the embedding, to all of them
    int choice, position, token;
    int width;
    float *x;  // (width)
} Residual;

// Ways into a running reply. Either may be NULL, and may change the numbers that it is given. The engine's
// thread calls them, so all replies wait meanwhile, and they must make no call to the engine.
typedef struct {
    void *context;
    // Before each draw. `so_far` is the prompt and the reply. Sampling and logprobs go by what it leaves.
    void (*logits)(void *context, int choice, const Tokens *so_far, float *logits, int vocab_size);
    // For each token at each depth. Such a request bypasses the prefix cache, and a GPU refuses it.
    void (*residual)(void *context, const Residual *at);
} Hooks;

// Start from engine_defaults. All that a request points to stays the caller's, and must outlive its job.
typedef struct {
    const Tokens *prompts;
    int n_prompts, n;  // each reply is a "choice": number p * n + i is the i-th to prompt p
    Sampling sampling;
    Rules rules;
    uint64_t cache_salt;               // prefixes are shared only among requests with the same
    Constraint constraint;             // all zero for none
    int logprobs, prompt_logprobs;     // how many of the likeliest tokens to list; -1 for no scores at all
    bool whole;                        // wake the reader at a finish, and seldom before
    bool (*abandoned)(void *context);  // or NULL. Asked once a step: true cancels the request
    void *context;
    Hooks hooks;
    bool no_disk_cache;  // nothing of it goes into prefix_cache_dir
} Request;

typedef enum { REFUSED_INVALID, REFUSED_TOO_LONG, REFUSED_BUSY } Refusal;  // why a request was not taken

// ---- 4. Events --------------------------------------------------------------

typedef enum {
    EVENT_REASONING,     // text
    EVENT_CONTENT,       // text
    EVENT_CALL,          // a tool call begins; the text is its name
    EVENT_ARGUMENTS,     // more of the last call's arguments, which join to JSON
    EVENT_TOKEN,         // a token, after whatever text it released
    EVENT_PROMPT_TOKEN,  // a token of the prompt, from the second on, if its logprobs were asked for
    EVENT_FINISH,        // a choice's last. The text is the stop string that ended it, or the error
} EventKind;

typedef enum {
    FINISH_STOP,
    FINISH_LENGTH,
    FINISH_TOOL_CALLS,
    FINISH_ABANDONED,  // from here on, the reply is not whole
    FINISH_ERROR,
    FINISH_DEAD_END,  // the request's own limits left no token to draw
} Finish;

typedef struct {
    int prompt, cached;         // tokens, and those of them that the cache held
    int completion, reasoning;  // tokens, and those of them that were thinking
} Usage;

typedef struct {  // what the raw logits said of a token
    float logprob;
    int rank, n_top;       // rank counts from 1
    const Candidate *top;  // the likeliest tokens, with their logprobs
} Score;

typedef struct {
    EventKind kind;
    int choice;
    Slice text;  // whole characters
    int token;   // at the finish: the stop id or EOS that ended it, or -1
    Finish finish;
    bool is_reasoning;  // the token counted as reasoning
    Usage usage;        // so far, in this choice; with each token and at the finish
    Score score;
    double time, start_time;  // when it happened, and when its choice left the queue, by clock_seconds
} Event;

// ---- 5. The engine ----------------------------------------------------------

typedef struct Engine Engine;
typedef struct Job Job;

// `model` is a folder, a GGUF file or a hub name. The engine has its own thread, and any thread may submit.
PUBLIC Engine *engine_open(const char *model, const Options *options, Error *error);
PUBLIC const Tokenizer *engine_tokenizer(const Engine *e);
PUBLIC Request engine_defaults(const Engine *e);  // one reply, sampled as the checkpoint advises
PUBLIC Job *engine_submit(Engine *e, const Request *request, Refusal *refusal, Error *error);
PUBLIC bool job_wait(Job *job, double seconds);  // true once job_next would not block
PUBLIC const Event *job_next(Job *job);          // valid until the next call; NULL after the last
PUBLIC void job_close(Job *job);                 // cancels what still runs
PUBLIC void engine_close(Engine *e);             // after every job is closed

typedef struct {
    int vocab_size, n_layers, hidden_size;
    int max_context;  // positions in one sequence
} Shape;

PUBLIC Shape engine_shape(const Engine *e);

// ---- 6. Sessions ------------------------------------------------------------

// A model and one text, with no engine around them: no thread, scheduler or sampler.
typedef struct Session Session;

PUBLIC Session *session_open(const char *model, const Options *options, Error *error);
PUBLIC const Tokenizer *session_tokenizer(const Session *s);
PUBLIC Shape session_shape(const Session *s);
// Appends ids to the text. Returns the next token's logits, which are valid until the next call; or NULL.
PUBLIC const float *session_forward(Session *s, const int *ids, int count, Error *error);
PUBLIC bool session_is_end(const Session *s, int id);  // one of the model's EOS ids
PUBLIC void session_clear(Session *s);                 // the text is empty again
PUBLIC void session_close(Session *s);

typedef struct Trace Trace;  // what happened inside a model as it read one text

typedef struct {
    const char *name;   // input_ids, logits, hidden_states.N, attentions.N...: see docs/experiments.md
    const char *dtype;  // "F32" or "I64", as safetensors spells them
    int n_dimensions;
    int64_t shape[4];
    const void *data;  // row-major
} TraceTensor;

// Runs the ids, which replace the session's text. The trace may outlive the session. A session on a GPU is
// refused, and so is a trace that would not fit in memory.
PUBLIC Trace *session_trace(Session *s, const int *ids, int count, Error *error);
PUBLIC int trace_count(const Trace *t);
PUBLIC const TraceTensor *trace_tensor(const Trace *t, int i);  // NULL past the last
PUBLIC void trace_close(Trace *t);

// ---- 7. Chat ----------------------------------------------------------------

typedef struct Assistant Assistant;  // an engine with its chat template. Any thread may ask it
typedef struct Turn Turn;            // one request to it, and the reply. One thread at a time may read it

typedef struct {
    Slice id, name;
    Slice arguments;  // JSON, unless the reply was cut short
} AnswerCall;

typedef struct {  // one choice, whole. A NUL follows each text
    Slice reasoning, content;
    const AnswerCall *calls;
    int n_calls;
    Finish finish;
    Usage usage;
    Slice message;  // the thought, content and calls as JSON, to append to the next request's messages
    const Tokens *prompt, *tokens;  // the ids that the model read, and those that it wrote
} Answer;

// `chat_template` is Jinja or the name of a file of it, or NULL for the model's own.
PUBLIC Assistant *assistant_open(const char *model, const Options *options, const char *chat_template,
                                 Error *error);
PUBLIC Engine *assistant_engine(const Assistant *a);  // which stays the assistant's to close
// `json` is the body that /v1/chat/completions or /v1/completions would take. `hooks` and `refusal` may be
// NULL. What is given is copied, and neither call waits for the model.
PUBLIC Turn *assistant_chat(Assistant *a, const char *json, const Hooks *hooks, Refusal *refusal,
                            Error *error);
PUBLIC Turn *assistant_complete(Assistant *a, const char *json, const Hooks *hooks, Refusal *refusal,
                                Error *error);
PUBLIC void assistant_close(Assistant *a);  // after every turn is closed

PUBLIC bool turn_wait(Turn *turn, double seconds);  // true once turn_next would not block
PUBLIC const Event *turn_next(Turn *turn);          // valid until the next call; NULL after the last
// Waits for the rest of the reply. The answer lasts as long as the turn. NULL if any choice has failed.
PUBLIC const Answer *turn_answer(Turn *turn, int choice, Error *error);
PUBLIC void turn_cancel(Turn *turn);  // does not wait, and any thread may call it
PUBLIC void turn_close(Turn *turn);   // cancels what still runs, and waits for the step in progress

#ifdef __cplusplus
}
#endif
#endif
