/* headers.h: the header of one message in a reply, and what it says that message is. */
#ifndef PONDER_HEADERS_H
#define PONDER_HEADERS_H

#include "base.h"
#include "syntax.h"

enum { MAX_HEADER_BYTES = 511 };  // any more of one are passed over

typedef struct {  // it starts as {0}
    char text[MAX_HEADER_BYTES + 1];
    size_t length;
    int n_tokens;
} Header;

typedef enum { ANSWER_MESSAGE, THOUGHT_MESSAGE, CALL_MESSAGE } MessageKind;

void header_clear(Header *h);
void header_add(Header *h, Slice bytes);  // one token. A marker's bytes are its text

MessageKind header_kind(const Header *h, const HeaderSyntax *syntax);
Slice header_tool(const Header *h, const HeaderSyntax *syntax);  // the name of the tool that it calls

#endif
