/* relay.c: a reply's events, at the pace of an HTTP client. This is all that joins reply.c to an Exchange.
 *
 * A handler writes into the exchange's `out` as events come. For a stream, that is sent only when the handler
 * would otherwise wait. So all that is ready goes out in one write, and a client that falls behind costs
 * less, not more.
 *
 * A client that keeps up is the usual case, and waking this thread for each of its tokens would cost as much
 * as the write. So the thread sleeps through the middle of such a reply, and the engine's thread sends the
 * tokens, as its deputy. That never waits: if the socket has no room, it wakes this thread to do the waiting.
 */
#include "api/api.h"
#include "api/mailbox.h"

enum { MAX_UNSENT_BYTES = 1 << 16 };

bool relay_start(Relay *relay) {
    Exchange *x = relay->x;
    Ask *ask = &relay->ask;
    if (!ask_read(ask, x->body, &x->problem)) return false;

    // A router asks for a request's tokens, to send it to the replica that has most of them cached.
    ask->only_tokens = has_suffix(x->path, "/render");
    if (ask->only_tokens) {
        if (ask_encode(ask, &x->problem)) write_rendered(&x->out, ask);
        return false;
    }
    if (!ask_prepare(ask, &x->problem)) return false;

    // The engine asks before each step whether the client is still there.
    ask->request.abandoned = x->left;
    ask->request.context = x;

    relay->reply = (Reply){.log_level = x->service->log_level, .label = x->path};
    if (!reply_start(&relay->reply, ask, &x->problem)) return false;
    if (x->service->log_level > 1) reply_log(&relay->reply, "request", x->body);

    relay->written = relay->reply.submitted;
    x->streaming = ask->report.stream;
    return true;
}

// Sends what has been written, if anything. Returns whether the client has taken it all.
static bool send_written(Relay *relay, bool may_wait) {
    Exchange *x = relay->x;
    if (!x->out.length && !relay->is_behind) return true;
    relay->written = clock_seconds();
    relay->is_behind = !x->flush(x, may_wait);
    return !relay->is_behind;
}

// The deputy. No finish is among its events, so reply_next has each of them to give.
static bool send_without_waiting(void *context, int n_events) {
    Relay *relay = context;
    for (int i = 0; i < n_events; i++)
        relay->write_event(relay->format, reply_next(&relay->reply, &relay->x->problem));
    return send_written(relay, false);
}

// Proxies drop a silent connection, and so do clients. A long wait is broken by an event or a comment.
static void write_keep_alive(Relay *relay) {
    if (relay->keep_alive) {
        relay->keep_alive(relay->format);
    } else {
        text_put(&relay->x->out, ": keep-alive\n\n");
    }
}

// Sends what has been written, and waits for an event that needs this thread. False if the client is gone.
static bool flush_and_wait(Relay *relay) {
    Job *job = relay->reply.job;
    if (relay->x->out.length < MAX_UNSENT_BYTES && job_wait(job, 0)) return true;

    // Logprobs are much more to write, and the model should not wait for that.
    Deputy *deputy = relay->ask.request.logprobs < 0 ? send_without_waiting : NULL;
    const double keep_alive = relay->x->service->keep_alive;
    const double most_silence = keep_alive ? keep_alive : INFINITY;

    while (send_written(relay, true)) {
        if (job_wait(job, 0)) return true;
        double patience = relay->written + most_silence - clock_seconds();
        if (patience > 0) {
            job_sleep(job, patience, deputy, relay);
            if (job_has_failed(job)) out_of_memory();  // the deputy may have left `out` half written
        } else {
            write_keep_alive(relay);
        }
    }
    return false;
}

void relay_run(Relay *relay) {
    Exchange *x = relay->x;
    while (true) {
        if (x->streaming && !flush_and_wait(relay)) {
            reply_drain(&relay->reply);  // a client that has left is told nothing, but its tokens still count
            return;
        }
        const Event *e = reply_next(&relay->reply, &x->problem);
        if (!e) break;
        relay->write_event(relay->format, e);
    }

    // The tokens before an error are not lost.
    bool broke_off = relay->reply.finish >= FINISH_ABANDONED;
    if (broke_off && x->streaming) send_written(relay, true);
}

void relay_end(Relay *relay) {
    Exchange *x = relay->x;
    x->abandoned = relay->reply.finish == FINISH_ABANDONED;
    reply_end(&relay->reply);
    ask_respell(&relay->ask, &x->problem);
    ask_free(&relay->ask);
}
