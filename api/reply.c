/* reply.c: a request as it runs. The server and the terminal both submit it here and read its events here, so
 * every token is counted and logged in one place, whoever hears of it.
 *
 *   1. Starting   submit, or say why not
 *   2. Events     wait, and count
 *   3. Ending     the log */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "api/ask.h"
#include "api/mailbox.h"

enum { SHORT_LOG_BYTES = 2048 };

// ---- 1. Starting ------------------------------------------------------------

void random_id(char out[ID_SIZE]) {
    snprintf(out, ID_SIZE, "%016" PRIx64 "%08" PRIx32, fresh_seed(), (uint32_t)fresh_seed());
}

// A busy engine is no fault of the request's. Any other refusal is laid on the likeliest field.
static void explain_refusal(const Ask *ask, Refusal refusal, const Error *error, Problem *p) {
    if (refusal == REFUSED_BUSY) {
        problem_set(p, 503, NULL, "%s", error->message);
        return;
    }
    const char *name = ask->is_chat ? "messages" : "prompt";
    if (ask->request.n * ask->request.n_prompts > MAX_CHOICES) name = "n";
    problem_set(p, 400, name, "%s", error->message);
    if (refusal == REFUSED_TOO_LONG) p->code = "context_length_exceeded";
}

bool reply_start(Reply *reply, const Ask *ask, Problem *p) {
    random_id(reply->id);
    reply->created = time(NULL);
    reply->submitted = clock_seconds();
    reply->choices_per_prompt = ask->request.n;
    reply->n_choices = ask->request.n * ask->request.n_prompts;

    Refusal refusal;
    Error error;
    reply->job = engine_submit(ask->service->engine, &ask->request, &refusal, &error);
    if (!reply->job) {
        explain_refusal(ask, refusal, &error, p);
        return false;
    }
    reply->times = allocate(reply->n_choices, sizeof *reply->times);
    return true;
}

// ---- 2. Events --------------------------------------------------------------

static void count_token(Reply *reply, const Event *e) {
    TokenTimes *times = &reply->times[e->choice];
    bool is_first = !times->first;
    double waited_since = is_first ? reply->submitted : times->latest;
    metrics_count_token(e->time - waited_since, is_first);

    times->latest = e->time;
    if (is_first) times->first = e->time;
    if (!reply->first_token) reply->first_token = e->time;
}

static void count_finish(Reply *reply, const Event *e) {
    // A prompt is counted with the first of its choices.
    if (e->choice % reply->choices_per_prompt == 0) {
        reply->usage.prompt += e->usage.prompt;
        reply->usage.cached += e->usage.cached;
    }
    reply->usage.completion += e->usage.completion;
    reply->usage.reasoning += e->usage.reasoning;

    reply->finish = e->finish;
    if (e->finish < FINISH_ABANDONED) reply->n_whole++;

    double first_token = reply->times[e->choice].first;
    metrics_count_finish(e, reply->submitted, first_token ? first_token : e->time);
}

static const Event *next_counted(Reply *reply) {
    const Event *e = job_next(reply->job);
    if (job_has_failed(reply->job)) out_of_memory();  // on the engine's thread, and so for this one too
    if (!e) return NULL;
    if (e->kind == EVENT_TOKEN) {
        count_token(reply, e);
    } else if (e->kind == EVENT_FINISH) {
        count_finish(reply, e);
    }
    return e;
}

const Event *reply_next(Reply *reply, Problem *p) {
    const Event *e = next_counted(reply);
    if (!e) return NULL;

    bool is_text = e->kind < EVENT_TOKEN;
    if (is_text && reply->log_level > 1) text_add(&reply->transcript, e->text.data, e->text.length);
    if (e->kind != EVENT_FINISH || e->finish < FINISH_ABANDONED) return e;

    // One broken choice ends the whole reply. A dead end is the request's own doing; an error is ours.
    if (e->finish != FINISH_ABANDONED) {
        int status = e->finish == FINISH_ERROR ? 500 : 400;
        problem_set(p, status, NULL, "%.*s", (int)e->text.length, e->text.data);
    }
    return NULL;
}

void reply_drain(Reply *reply) {
    while (next_counted(reply)) continue;
}

bool reply_succeeded(const Reply *reply) { return reply->n_whole == reply->n_choices; }

// ---- 3. Ending --------------------------------------------------------------

// As JSON in ASCII, so that no text can forge a line or drive the terminal.
void reply_log(const Reply *reply, const char *what, const cJSON *value) {
    Text text = {0};
    json_write(&text, value, &(JsonStyle){.comma = ",", .colon = ":", .ascii = true});
    int most = reply->log_level > 2 ? INT32_MAX : SHORT_LOG_BYTES;
    fprintf(stderr, "ponder: %s %s %.*s\n", reply->id, what, most, text.data);
    text_free(&text);
}

static const char *describe_ending(const Reply *reply) {
    static const char *const endings[] = {
        [FINISH_STOP] = "stop",
        [FINISH_LENGTH] = "length",
        [FINISH_TOOL_CALLS] = "tool_calls",
        [FINISH_ABANDONED] = "the client left",
        [FINISH_ERROR] = "error",
        [FINISH_DEAD_END] = "dead end",
    };
    bool has_failed = reply->finish >= FINISH_ERROR;
    return endings[reply_succeeded(reply) || has_failed ? reply->finish : FINISH_ABANDONED];
}

static void log_ending(const Reply *reply) {
    if (reply->log_level > 1) {
        cJSON *transcript = json_from_bytes(text_slice(&reply->transcript));
        reply_log(reply, "reply", transcript);
        cJSON_Delete(transcript);
    }

    // The rate is that of decoding: it leaves out the first token, and the wait for it.
    const Usage *usage = &reply->usage;
    double now = clock_seconds();
    double first = reply->first_token ? reply->first_token : now;
    double rate = usage->completion > 1 ? (usage->completion - 1) / fmax(now - first, 1e-6) : 0;
    fprintf(stderr,
            "ponder: %s %s: %d prompt tokens (%d cached), %d generated (%d reasoning), "
            "first in %.2f s, %.1f tok/s, %s\n",
            reply->id, reply->label, usage->prompt, usage->cached, usage->completion, usage->reasoning,
            first - reply->submitted, rate, describe_ending(reply));
}

void reply_end(Reply *reply) {
    if (!reply->job) return;
    job_close(reply->job);
    if (reply->log_level) log_ending(reply);
    free(reply->times);
    text_free(&reply->transcript);
}
