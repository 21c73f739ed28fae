/* page.c: the chat page at /. The assembler copies its parts into the binary, so there is no build step.
 *
 *   page.html          the layout
 *   page.css           the style
 *   page_maths.js      TeX to MathML
 *   page_markdown.js   Markdown to elements, as it arrives
 *   page_tokens.js     tokens, coloured by their probabilities
 *   page_turn.js       one question and its reply
 *   page_store.js      chats and settings in the browser's storage
 *   page_client.js     requests to the server
 *   page_chat.js       the conversation and its controls
 *
 * The scripts are joined into one module, in which each uses only those above it. */
#include "api/api.h"
#include "api/ask.h"

// Three strings. ELF and Mach-O spell .data and .text alike.
__asm__(".data\n"
        "ponder_page_layout:\n"
        ".incbin \"api/page.html\"\n"
        ".byte 0\n"
        "ponder_page_style:\n"
        ".incbin \"api/page.css\"\n"
        ".byte 0\n"
        "ponder_page_script:\n"
        ".incbin \"api/page_maths.js\"\n"
        ".incbin \"api/page_markdown.js\"\n"
        ".incbin \"api/page_tokens.js\"\n"
        ".incbin \"api/page_turn.js\"\n"
        ".incbin \"api/page_store.js\"\n"
        ".incbin \"api/page_client.js\"\n"
        ".incbin \"api/page_chat.js\"\n"
        ".byte 0\n"
        ".text");

// Each is bound to its label by name, since for Mach-O the compiler would put an underscore before it.
#define AT_LABEL(label) __asm__(label) __attribute__((visibility("hidden")))
extern const char page_layout[] AT_LABEL("ponder_page_layout");
extern const char page_style[] AT_LABEL("ponder_page_style");
extern const char page_script[] AT_LABEL("ponder_page_script");

// The browser is to run only the script and the style that bear this response's nonce, to load nothing, to
// call only this server, and to refuse any string that is given to it as HTML.
static void put_policy(Text *out, const char *nonce) {
    text_printf(
        out,
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; connect-src 'self'; "
        "script-src 'nonce-%s'; style-src 'nonce-%s'; img-src data:; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'\">\n",
        nonce, nonce);
}

void serve_page(Exchange *x) {
    char nonce[ID_SIZE];
    random_id(nonce);

    x->content_type = "text/html; charset=utf-8";
    text_put(&x->out, "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n");
    put_policy(&x->out, nonce);
    text_printf(&x->out, "<style nonce=\"%s\">\n%s</style>\n", nonce, page_style);
    text_put(&x->out, page_layout);
    text_printf(&x->out, "<script type=\"module\" nonce=\"%s\">\n%s</script>\n</html>\n", nonce, page_script);
}
