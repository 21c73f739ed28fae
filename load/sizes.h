/* sizes.h: reads numbers from a config. It keeps the first fault, so that they can be listed without a test
 * after each. */
#ifndef PONDER_SIZES_H
#define PONDER_SIZES_H

#include "load/config.h"

typedef struct {
    const cJSON *json;
    const Family *family;
    bool failed;
    Error *error;
} Sizes;

enum { REQUIRED = 0 };

// In each, `otherwise` stands in for a key that is missing or null.
int read_size(Sizes *s, const char *key, int otherwise, int most);  // from 1 to `most`. After a fault, 1
int read_count(Sizes *s, const char *key, int most);                // from 0, which is also the default
float read_factor(Sizes *s, const char *key, double otherwise);     // above 0. After a fault, 1

// layers.c: gives each layer of the config the parts that it has, out of a Layer that has them all.
bool layers_read(Config *c, const Layer *parts, Sizes *s);

#endif
