/* calls.h: the ways in which models spell a tool call. */
#ifndef PONDER_CALLS_H
#define PONDER_CALLS_H

typedef enum {
    CALLS_NONE,
    CALLS_JSON,  // <tool_call>\n{"name": "f", "arguments": {"k": 1}}\n</tool_call>
    CALLS_XML,   // <tool_call>\n<function=f>\n<parameter=k>\n1\n</parameter>\n</function>\n</tool_call>
    CALLS_BARE,  // {"name": "f", "parameters": {"k": 1}}
} CallSyntax;

// <tool_call> and </tool_call> are recognised by token id, so a grammar must not let other tokens spell
// them. In a grammar's vocabulary those two tokens are these bytes, which UTF-8 never holds.
#define CALL_OPEN "\xfe\xfe"
#define CALL_CLOSE "\xff\xfe"

#endif
