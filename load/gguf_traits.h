/* gguf_traits.h: the part of a GGUF's config that only some families have. */
#ifndef PONDER_GGUF_TRAITS_H
#define PONDER_GGUF_TRAITS_H

#include "load/gguf_keys.h"

// `config` already has what all families share.
bool gguf_write_traits(cJSON *config, const Gguf *g, const Architecture *a, Error *error);

#endif
