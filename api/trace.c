/* trace.c: `ponder trace`: from the flags to a trace, and on to whatever is to be done with it.
 * trace_parts.h lists the files that do the work.
 *
 *   1. Two files
 *   2. The tokens
 *   3. A run */
#include <stdlib.h>
#include <unistd.h>

#include "api/overflow.h"
#include "api/terminal.h"
#include "api/trace_parts.h"
#include "load/disk.h"
#include "load/gguf.h"

static bool has_chat_flags(const Settings *s) { return s->system || s->chat_template || s->variables->child; }

// ---- 1. Two files -----------------------------------------------------------

// The only model that is one file is a GGUF.
static bool names_a_trace(const char *model) {
    if (folder_exists(model) || is_gguf_name(model)) return false;
    return file_exists(model) || has_suffix(model, ".safetensors");
}

static bool has_model_flags(const Options *o) {
    return o->device || o->threads || o->quantization || o->dummy_weights || o->max_model_len ||
           o->max_num_batched_tokens || o->cache_bytes || o->gpu_memory_utilization ||
           o->pipeline_parallel_size || o->fp8_cache || o->fp8_prompts || o->enforce_eager || o->steer ||
           o->hf_overrides;
}

static bool compare_files(const Settings *s, Error *error) {
    bool wants_a_run =
        s->prompt || s->lens || s->output || s->as_chat || has_chat_flags(s) || has_model_flags(&s->engine);
    if (wants_a_run || !s->against)
        return fail(error,
                    "%s is taken for a trace, which goes with --against FILE and nothing else. A model is a "
                    "folder, a .gguf file or a hub name",
                    s->model);

    Tensors *a = tensors_open_file(s->model, error);
    Tensors *b = a ? tensors_open_file(s->against, error) : NULL;
    bool ok = b && trace_compare(a, b, error);
    tensors_close(a);
    tensors_close(b);
    return ok;
}

// ---- 2. The tokens ----------------------------------------------------------

static bool is_prompt_piped(const Settings *s) {
    if (s->wants_stdin) return true;
    if (s->prompt || isatty(STDIN_FILENO)) return false;
    return !s->against || stdin_seems_meant();  // the other trace can give the tokens
}

// It may be left empty.
static bool read_prompt(Text *prompt, const Settings *s, Error *error) {
    if (s->prompt && s->wants_stdin) return fail(error, "give a prompt or -, but not both");
    if (is_prompt_piped(s)) return read_piped_text(prompt, !s->as_chat, error);

    text_put(prompt, s->prompt ? s->prompt : "");
    return check_utf8(text_slice(prompt), "the prompt", error);
}

// With no prompt, the tokens are those of the other trace.
static bool borrow_ids(Tokens *ids, const Settings *s, const Tensors *other, Error *error) {
    if (s->prompt) return fail(error, "the prompt is empty");
    if (!other || s->as_chat) return fail(error, "give a prompt after MODEL, or on standard input");
    if (trace_read_ids(ids, other, error)) return true;
    return fail(error, "there is no prompt, and %s cannot give one: %s", s->against, error->message);
}

static bool render_as_chat(Text *out, const Settings *s, const Session *session, Slice prompt, Error *error) {
    Chat *chat = chat_open(session->checkpoint, s->chat_template, s->variables, error);
    if (!chat) return false;

    cJSON *messages = first_messages(s);
    cJSON_AddItemToArray(messages, new_message("user", prompt));

    Conversation conversation = {.messages = messages, .effort = EFFORT_UNSAID, .generation_prompt = true};
    Problem problem = {0};
    bool ok = chat_render(out, chat, &conversation, &problem);
    if (!ok) *error = problem.error;

    cJSON_Delete(messages);
    chat_close(chat);
    return ok;
}

static bool encode_text(Tokens *ids, const Session *session, Slice text, bool add_special, Error *error) {
    int context = session_shape(session).max_context;
    Encoded encoded = encode_up_to(ids, context, session_tokenizer(session), text, add_special, error);
    if (encoded == ENCODED_PART)
        return fail(error, "over %d tokens would pass the context of %d", ids->count, context);
    return encoded == ENCODED_ALL;
}

static bool encode_prompt(Tokens *ids, const Settings *s, const Session *session, Slice prompt,
                          Error *error) {
    if (!s->as_chat) return encode_text(ids, session, prompt, true, error);

    Text rendered = {0};
    bool ok = render_as_chat(&rendered, s, session, prompt, error);
    if (ok) ok = encode_text(ids, session, text_slice(&rendered), false, error);
    text_free(&rendered);
    return ok;
}

// ---- 3. A run ---------------------------------------------------------------

static bool check_flags(const Settings *s, Error *error) {
    if (s->engine.device == DEVICE_CUDA)
        return fail(error,
                    "a trace cannot look inside a GPU. Leave out --device cuda, and it runs on the CPU");
    if (has_chat_flags(s) && !s->as_chat)
        return fail(error, "--system, --chat-template and the template's variables need --chat");
    if (s->system && !check_utf8(slice_of(s->system), "the system prompt", error)) return false;

    if (s->output && s->against && disk_is_same(s->output, s->against))
        return fail(error, "--output would replace the trace that --against names");
    return !s->output || trace_check_output(s->output, error);
}

static bool compare_with(const Trace *trace, const Tensors *other, Error *error) {
    Tensors *own = trace_as_tensors(trace, error);
    bool ok = own && trace_compare(own, other, error);
    tensors_close(own);
    return ok;
}

static bool trace_ids(const Settings *s, Session *session, const Tokens *ids, const Tensors *other,
                      Error *error) {
    TraceExtent extent = s->output || other ? WHOLE_TRACE : BRIEF_TRACE;
    Progress progress = progress_start();
    Trace *trace = trace_record(session, ids->items, ids->count, extent, &progress, error);
    progress_end(&progress);
    if (!trace) return false;

    // The file comes first, so that a reader who closes the pipe early does not lose it.
    bool ok = !s->output || trace_write(trace, s->output, error);
    if (ok && !other) trace_show(trace, session);
    if (ok && s->lens) trace_show_lens(trace, session);
    if (ok && other) ok = compare_with(trace, other, error);
    trace_close(trace);
    return ok;
}

static Session *open_on_cpu(const Settings *s, Error *error) {
    Options options = s->engine;
    if (options.device == DEVICE_AUTO) options.device = DEVICE_CPU;
    return session_open(s->model, &options, error);
}

// All that can be checked without the model is, so that a mistake fails before a download or a long load.
static bool trace_prompt(const Settings *s, Slice prompt, const Tensors *other, Error *error) {
    Tokens ids = {0};
    bool ok = prompt.length || borrow_ids(&ids, s, other, error);
    Session *session = ok ? open_on_cpu(s, error) : NULL;
    ok = session != NULL;
    if (ok && prompt.length) ok = encode_prompt(&ids, s, session, prompt, error);
    if (ok) ok = trace_ids(s, session, &ids, other, error);

    session_close(session);
    free(ids.items);
    return ok;
}

bool command_trace(Settings *s, Error *error) {
    if (names_a_trace(s->model)) return compare_files(s, error);
    if (!check_flags(s, error)) return false;

    Tensors *other = s->against ? tensors_open_file(s->against, error) : NULL;
    if (s->against && !other) return false;

    Text prompt = {0};
    bool ok = read_prompt(&prompt, s, error);
    if (ok) ok = trace_prompt(s, text_slice(&prompt), other, error);
    text_free(&prompt);
    tensors_close(other);
    return ok;
}
