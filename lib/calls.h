/* calls.h: the reader of tool calls. syntax.h says how each family writes them.
 *
 * Text goes in, and comes out in pieces. Each call in it is recovered, or comes out as the text that it was,
 * less any markers and tags that its syntax reserves. */
#ifndef PONDER_CALLS_H
#define PONDER_CALLS_H

#include "syntax.h"

enum { HELD_ARGUMENT_BYTES = 256 };  // a call waits to be whole, or for its arguments to grow past this

typedef struct {
    const struct cJSON *tools;  // OpenAI's list of functions; or NULL
    const Syntax *own;          // the model's row. It may also slip into another's
    const int *ids;             // (N_MARKERS): its markers' tokens. One that is -1 is known by its text
    const Slice *tool;          // if the text is the body of a message to this tool; else NULL
    bool in_thought;            // so that text which is no call comes out just as it went in
    bool bare;                  // a call may begin the text, with no marker
    bool exact;                 // a grammar holds every call to its form
    bool single;                // all that follows the first call is dropped
} CallRules;

typedef enum { PIECE_TEXT, PIECE_NAME, PIECE_ARGUMENTS } PieceKind;

typedef struct {
    PieceKind kind;
    Slice text;  // valid until the reader is given more
} Piece;

typedef struct {
    int n_whole;
    int n_unfinished;          // calls that were begun, and then came out as text after all
    const CallSyntax *syntax;  // the row by which the last was read; NULL if it did not begin as that says
} CallTally;

typedef struct CallReader CallReader;

CallReader *calls_open(const CallRules *rules);
void calls_read(CallReader *r, Slice bytes, Marker marker);  // one token
void calls_end(CallReader *r, bool was_cut);                 // by a limit, not by the model
bool calls_take(Piece *piece, CallReader *r);                // the next piece, if there is one
CallTally calls_tally(const CallReader *r);
void calls_close(CallReader *r);

// For a caller who does not yet know whether it wants the calls, and so leaves them in the reader.
Slice calls_take_text(CallReader *r);   // what comes before the first call
Slice calls_held(const CallReader *r);  // all the rest, as it was written

typedef enum { NO_CALL_HELD, PART_OF_CALL_HELD, WHOLE_CALL_HELD } HeldCall;

#endif
