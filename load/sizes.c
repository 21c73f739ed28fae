/* sizes.c: a config's numbers, each checked against its range. */
#include "load/sizes.h"

#include <float.h>

static int read_whole(Sizes *s, const char *key, int otherwise, int least, int most) {
    if (s->failed) return least;
    const cJSON *given = json_get(s->json, key);
    int64_t size = otherwise;
    bool whole = !given || json_integer(&size, given);
    if (whole && size >= least && size <= most) return (int)size;

    if (!given && otherwise == REQUIRED) {
        error_set(s->error, "%s is missing", key);
    } else {
        error_set(s->error, "%s must be a whole number from %d to %d", key, least, most);
    }
    s->failed = true;
    return least;
}

int read_size(Sizes *s, const char *key, int otherwise, int most) {
    return read_whole(s, key, otherwise, 1, most);
}

int read_count(Sizes *s, const char *key, int most) { return read_whole(s, key, 0, 0, most); }

float read_factor(Sizes *s, const char *key, double otherwise) {
    if (s->failed) return 1;
    const cJSON *given = json_get(s->json, key);
    if (!given) return (float)otherwise;

    double factor = cJSON_GetNumberValue(given);  // NaN if it is no number
    if (factor >= FLT_MIN && factor <= FLT_MAX) return (float)factor;
    error_set(s->error, "%s must be a number above 0", key);
    s->failed = true;
    return 1;
}
