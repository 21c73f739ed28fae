/* guest.h: a Constraint that is some other program's code, wrapped so that the engine can call it. */
#ifndef PONDER_GUEST_H
#define PONDER_GUEST_H

#include "core.h"

typedef struct Guest Guest;

Guest *guest_open(Constraint *constraint, int n_choices);  // puts its own in that place. NULL without memory
void guest_close(Guest *guest);                            // ends the states that the engine has not

#endif
