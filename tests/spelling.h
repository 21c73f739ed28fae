/* spelling.h: lets a test write JSON in a C string with no escapes: ` stands for ", and @ for `. */
#ifndef PONDER_TEST_SPELLING_H
#define PONDER_TEST_SPELLING_H

#include "lib/base.h"

static inline Text spelt_out(const char *text) {
    Text out = {0};
    text_put(&out, text);
    for (char *at = out.data; *at; at++) {
        if (*at == '`') *at = '"';
        if (*at == '@') *at = '`';
    }
    return out;
}

#endif
