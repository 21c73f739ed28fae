/* page.c: the chat page at /. The assembler copies page.html into the binary, so there is no build step. */
#include "api/api.h"

__asm__(".data\nponder_page: .incbin \"api/page.html\"\n.byte 0\n.text");
extern const char page[] __asm__("ponder_page") __attribute__((visibility("hidden")));

void serve_page(Exchange *x) {
    x->content_type = "text/html; charset=utf-8";
    text_put(&x->out, page);
}
