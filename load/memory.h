/* memory.h: room on the device for a model's activations and its cache. */
#ifndef PONDER_MEMORY_H
#define PONDER_MEMORY_H

#include "load/model.h"

#define GIB 1073741824.0

double memory_left(Backend *b, const Options *o);  // the bytes that weights and cache may still take

// These two need the model's backend, its limits and its layers' shapes.
bool memory_for_activations(Model *stage, int hidden_size, Error *error);
bool memory_for_cache(Model *last, const Options *o,
                      Error *error);  // for all stages. It may lower max_context

typedef struct {  // one page of the cache, or one slot, with its parts in all the layers of all the stages
    bool is_slot;
    int number;
} Cell;

// On the host those parts lie end to end, and take ModelInfo's page_bytes or slot_bytes.
bool memory_read_cell(void *host, const Model *last, Cell cell);
void memory_write_cell(const Model *last, Cell cell, const void *host);

#endif
