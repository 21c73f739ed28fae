/* guest.c: stands between the engine and a Constraint that a program has brought.
 *
 * The engine calls a constraint within the request's account. That suits our own grammars, which need no
 * ending if the account fails. A program's must be kept out of the account, whatever it does with cJSON or
 * our tokenizer, and each state that it starts must be ended. */
#include "api/guest.h"

#include "lib/account.h"

typedef struct {
    const Constraint *theirs;
    void *state;  // NULL if the seat is free
} Seat;

struct Guest {
    Constraint theirs;
    int n_seats;
    Seat seats[];  // one for each choice
};

static void *guest_start(void *context) {
    Guest *guest = context;
    Seat *seat = guest->seats;
    while (seat->state) seat++;

    Attempt *paused = attempt_pause();
    *seat = (Seat){.theirs = &guest->theirs, .state = guest->theirs.start(guest->theirs.grammar)};
    attempt_resume(paused);
    return seat->state ? seat : NULL;
}

static const uint64_t *guest_allowed(void *context) {
    const Seat *seat = context;
    Attempt *paused = attempt_pause();
    const uint64_t *mask = seat->theirs->allowed(seat->state);
    attempt_resume(paused);
    return mask;
}

static bool guest_accept(void *context, int id) {
    const Seat *seat = context;
    Attempt *paused = attempt_pause();
    bool is_accepted = seat->theirs->accept(seat->state, id);
    attempt_resume(paused);
    return is_accepted;
}

static bool guest_complete(void *context) {
    const Seat *seat = context;
    Attempt *paused = attempt_pause();
    bool is_complete = seat->theirs->complete(seat->state);
    attempt_resume(paused);
    return is_complete;
}

static void guest_end(void *context) {
    Seat *seat = context;
    Attempt *paused = attempt_pause();
    seat->theirs->end(seat->state);
    attempt_resume(paused);
    seat->state = NULL;
}

Guest *guest_open(Constraint *constraint, int n_choices) {
    Guest *guest = calloc(1, sizeof *guest + n_choices * sizeof(Seat));
    if (!guest) return NULL;
    guest->theirs = *constraint;
    guest->n_seats = n_choices;

    *constraint = (Constraint){
        .grammar = guest,
        .start = guest_start,
        .allowed = guest_allowed,
        .accept = guest_accept,
        .complete = guest_complete,
        .end = guest_end,
    };
    return guest;
}

void guest_close(Guest *guest) {
    if (!guest) return;
    for (int i = 0; i < guest->n_seats; i++)
        if (guest->seats[i].state) guest_end(&guest->seats[i]);
    free(guest);
}
