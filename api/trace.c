/* trace.c: `ponder trace`. */
#include "api/commands.h"

bool command_trace(Settings *s, Error *error) {
    (void)s;
    return fail(error, "trace is not built yet");
}
