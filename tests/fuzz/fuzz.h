/* fuzz.h: what every fuzz target shares.
 *
 * A target is a file that defines LLVMFuzzerTestOneInput. It gives one input to a parser, and ends the
 * process if a promise is broken. Two programs can drive it: libFuzzer, which is led by coverage, and
 * replay.c, which is led by a seed and so does the same each time. Both change inputs with mutate.c. */
#ifndef PONDER_FUZZ_H
#define PONDER_FUZZ_H

#include <stdio.h>
#include <stdlib.h>

#include "lib/json.h"

#define SEEDS "build/fuzz/seeds"  // what seeds.py writes

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

// ---- support.c ----

#define EXPECT(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition))
_Noreturn void give_up(const char *file, int line, const char *condition);

bool same_bytes(Slice a, Slice b);
bool is_utf8(Slice text);
bool is_json(Slice text);

// Takes the front of an input off it: up to a separator, which is dropped, or else all.
Slice take_until(Slice *input, const char *separator);
cJSON *take_json_line(Slice *input);                         // or NULL
Text text_copy(Slice bytes);                                 // a copy, with a NUL after it
void put_repeated(Text *out, Slice pattern, size_t length);  // zeros, if the pattern is empty

const char *scratch_folder(void);       // the process's own, which goes when it ends well
void empty_folder(const char *folder);  // makes it, or deletes all that is in it
void write_file(const char *folder, const char *name, Slice bytes);
Text read_file(const char *path);

// Writes the files that an input spells, each after a line "== NAME". See support.c for .safetensors.
void write_files(const char *folder, Slice input);

// ---- mutate.c ----

void mutate(Text *input, uint64_t seed);  // makes one change

#endif
