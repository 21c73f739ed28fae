/* shelf.c: `ponder list` and `ponder rm`. */
#include "api/commands.h"

bool command_list(Settings *s, Error *error) {
    (void)s;
    return fail(error, "list is not built yet");
}

bool command_rm(Settings *s, Error *error) {
    (void)s;
    return fail(error, "rm is not built yet");
}
