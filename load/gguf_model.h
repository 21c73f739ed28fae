/* gguf_model.h: presents a GGUF as the checkpoint that it was converted from, so that nothing after
 * checkpoint.h knows of GGUF. llama.cpp's converter renames everything and changes some of it. These undo
 * that. */
#ifndef PONDER_GGUF_MODEL_H
#define PONDER_GGUF_MODEL_H

#include "load/checkpoint.h"
#include "load/gguf.h"

// ---- gguf_config.c ----

// What config.json and generation_config.json would say. It reads the tensors' entries.
cJSON *gguf_config(Gguf *g, Error *error);

// Whether the header shows a model that can be run: by its architecture, its tokenizer and its types.
bool gguf_check_header(const Gguf *g, Error *error);

// ---- gguf_tensors.c ----

Tensors *gguf_present_tensors(Gguf *g, Error *error);  // after gguf_config. They need `g` to stay open

// ---- gguf_text.c ----

bool gguf_check_tokenizer(const Gguf *g, Error *error);  // quickly, whether its kind is one that ponder has
bool gguf_read_text(Checkpoint *c, Error *error);        // the tokenizer, the templates and the stop ids

#endif
