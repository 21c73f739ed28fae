/* jinja_parse.c: a template's source to a tree, by recursive descent.
 *
 * Outside tags the parser reads the source directly. Inside one it holds a single token of look-ahead, and
 * never looks past the tag's end, since what follows that is text.
 *
 *   1. Tokens       names, literals and symbols inside a tag
 *   2. Expressions  from the tightest binding to the loosest
 *   3. Text         what lies between tags, and the white space that they remove
 *   4. Statements   one function for each tag */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "jinja_private.h"

enum { MAX_NESTING = 100 };

typedef enum { TOKEN_NAME, TOKEN_LITERAL, TOKEN_SYMBOL, TOKEN_END } TokenKind;

typedef struct {
    Run run;
    const char *start, *at, *end;  // a NUL follows the source, and none is in it
    TokenKind kind;                // of the current token
    Value spelling, literal;
    const char *closer;  // of the open tag: "}}" or "%}"
    int brackets;        // while one is open, "}}" does not end the tag
    bool in_loop;
} Parser;

// ---- 1. Tokens --------------------------------------------------------------

static Value source_between(const char *from, const char *to) {
    return (Value){.type = STRING, .text = from, .length = (int)(to - from)};
}

static void move_to(Parser *p, const char *to) {
    for (; p->at < to; p->at++) p->run.line += *p->at == '\n';
}

static const char *after_space(Parser *p, const char *at) {
    return string_strip(&p->run, source_between(at, p->end), (Value){0}, LEFT).text;
}

static int read_hex(Parser *p, int n_digits) {
    char digits[5] = {0};
    for (int i = 0; i < n_digits && isxdigit((uint8_t)*p->at); i++) digits[i] = *p->at++;
    int code = (int)strtol(digits, NULL, 16);
    if (!digits[n_digits - 1] || (code >= 0xd800 && code < 0xe000))
        run_fail(&p->run, "a string has an escape that is not a character");
    return code;
}

// What follows a backslash. As in Python, one that starts no escape stands for itself.
static void read_escape(Parser *p) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = *p->at;
    if (!c) return;
    move_to(p, p->at + 1);
    if (strchr(letters, c)) {
        run_put_code(&p->run, meanings[strchr(letters, c) - letters]);
    } else if (c == 'x' || c == 'u') {
        run_put_code(&p->run, read_hex(p, c == 'x' ? 2 : 4));
    } else if (strchr("01234567NU", c)) {
        run_fail(&p->run, "the escape \\%c is not supported", c);
    } else if (c != '\n') {
        run_add(&p->run, p->at - 2, 2);
    }
}

// Adjacent literals make one string.
static Value read_string(Parser *p) {
    size_t start = p->run.out->length;
    for (const char *next = p->at; *next == '"' || *next == '\''; next = after_space(p, ++p->at)) {
        move_to(p, next + 1);
        for (int first_line = p->run.line; *p->at != *next;) {
            if (p->at == p->end) {
                p->run.line = first_line;
                run_fail(&p->run, "a string has no closing quote");
            }
            move_to(p, p->at + 1);
            if (p->at[-1] == '\\') {
                read_escape(p);
            } else {
                run_add(&p->run, p->at - 1, 1);
            }
        }
    }
    return string_take(&p->run, start);
}

static Value read_number(Parser *p) {
    char *end;
    errno = 0;
    Value number = new_integer(strtoll(p->at, &end, 10));
    bool has_point = *end == '.' && isdigit((uint8_t)end[1]) && p->at[-1] != '.';  // x.0.1 is two indices
    if (has_point || *end == 'e' || *end == 'E') {
        number = new_float(strtod(p->at, &end));
    } else if (errno) {
        run_fail(&p->run, "an integer is too long for 64 bits");
    }
    p->at = end;
    return number;
}

static void read_symbol(Parser *p) {
    char c = *p->at;
    if (!strchr("+-*/%~[](){}=<>!.:|,", c)) run_fail(&p->run, "unexpected character in a tag");
    p->brackets += (strchr("[({", c) != NULL) - (strchr("])}", c) != NULL);
    p->at += (strchr("*/", c) && p->at[1] == c) || (strchr("=<>!", c) && p->at[1] == '=') ? 2 : 1;
}

static bool is_name_byte(char c) { return isalnum((uint8_t)c) || c == '_' || (uint8_t)c >= 0x80; }

static void advance(Parser *p) {
    move_to(p, after_space(p, p->at));
    const char *first = p->at;
    bool sign = *first == '-' || (*first == '+' && *p->closer == '%');
    if (first == p->end) run_fail(&p->run, "the template ends inside a tag: expected '%s'", p->closer);
    if (p->brackets <= 0 && starts_with(first + sign, p->closer)) {
        p->kind = TOKEN_END;
        p->at += sign + 2;
    } else if (*first == '"' || *first == '\'' || isdigit((uint8_t)*first)) {
        p->kind = TOKEN_LITERAL;
        p->literal = isdigit((uint8_t)*first) ? read_number(p) : read_string(p);
    } else if (is_name_byte(*first)) {
        p->kind = TOKEN_NAME;
        while (is_name_byte(*p->at)) p->at++;
    } else {
        p->kind = TOKEN_SYMBOL;
        read_symbol(p);
    }
    p->spelling = source_between(first, p->at);
}

static bool sees(const Parser *p, const char *spelling) { return string_is(p->spelling, spelling); }

static bool accept(Parser *p, const char *spelling) {
    if (!sees(p, spelling)) return false;
    advance(p);
    return true;
}

_Noreturn static void unexpected(Parser *p, const char *expected) {
    run_fail(&p->run, "expected %s, found '%.*s'", expected, SHOWN(p->spelling));
}

static void expect(Parser *p, const char *spelling) {
    if (!accept(p, spelling)) run_fail(&p->run, "expected '%s', found '%.*s'", spelling, SHOWN(p->spelling));
}

static Value expect_name(Parser *p) {
    Value name = p->spelling;
    if (p->kind != TOKEN_NAME) unexpected(p, "a name");
    advance(p);
    return name;
}

// ---- 2. Expressions ---------------------------------------------------------

static Node *parse_expression(Parser *p);

static Node *new_node(Parser *p, NodeKind kind, Node *subject) {
    Node *node = run_allocate(&p->run, sizeof *node);
    *node = (Node){.kind = kind, .line = p->run.line, .subject = subject};
    return node;
}

static Node *new_leaf(Parser *p, NodeKind kind, Value value) {
    Node *node = new_node(p, kind, NULL);
    node->value = value;
    return node;
}

// Puts a node at the end of a list, and returns the new end.
static Node **link_node(Node **tail, Node *node) {
    *tail = node;
    return &node->next;
}

// Steps over the comma before each item of a bracketed list but the first, and over the closing bracket.
static bool has_item(Parser *p, const Node *list, const char *bracket) {
    if (list->items && !sees(p, bracket) && !accept(p, ",")) expect(p, bracket);
    return !accept(p, bracket);
}

// One item, or a tuple of them if there is a comma.
static Node *parse_tuple(Parser *p, Node *(*parse_item)(Parser *)) {
    Node *first = parse_item(p), **tail = &first->next;
    if (!sees(p, ",")) return first;
    while (accept(p, ",") && p->kind != TOKEN_END && !sees(p, ")") && !sees(p, "in"))
        tail = link_node(tail, parse_item(p));
    Node *tuple = new_leaf(p, NODE_ARRAY, (Value){.type = TUPLE});
    tuple->items = first;
    return tuple;
}

static Node *parse_name(Parser *p) {
    Node *node = new_leaf(p, NODE_LITERAL, (Value){.type = NONE});
    if (accept(p, "true") || accept(p, "True")) {
        node->value = new_boolean(true);
    } else if (accept(p, "false") || accept(p, "False")) {
        node->value = new_boolean(false);
    } else if (!accept(p, "none") && !accept(p, "None")) {
        node->kind = NODE_NAME;
        node->value = expect_name(p);
    }
    return node;
}

static Node *parse_primary(Parser *p) {
    if (p->kind == TOKEN_NAME) return parse_name(p);
    Node *node = NULL;
    if (p->kind == TOKEN_LITERAL) {
        node = new_leaf(p, NODE_LITERAL, p->literal);
        advance(p);
    } else if (accept(p, "(")) {
        node =
            sees(p, ")") ? new_leaf(p, NODE_ARRAY, (Value){.type = TUPLE}) : parse_tuple(p, parse_expression);
        expect(p, ")");
    } else if (accept(p, "[")) {
        node = new_leaf(p, NODE_ARRAY, (Value){.type = LIST});
        for (Node **tail = &node->items; has_item(p, node, "]");) tail = link_node(tail, parse_expression(p));
    } else if (accept(p, "{")) {
        node = new_node(p, NODE_DICT, NULL);
        for (Node **tail = &node->items; has_item(p, node, "}");) {
            tail = link_node(tail, parse_expression(p));
            expect(p, ":");
            tail = link_node(tail, parse_expression(p));
        }
    } else {
        unexpected(p, "an expression");
    }
    return node;
}

static Node *parse_argument(Parser *p) {
    if (accept(p, "**")) return new_node(p, NODE_SPREAD, parse_expression(p));
    Node *node = parse_expression(p);
    if (node->kind == NODE_NAME && accept(p, "=")) {
        node->kind = NODE_KEYWORD;
        node->subject = parse_expression(p);
    }
    return node;
}

static Node *parse_arguments(Parser *p, Node *call) {
    expect(p, "(");
    for (Node **tail = &call->items; has_item(p, call, ")");) tail = link_node(tail, parse_argument(p));
    return call;
}

static Node *parse_bound(Parser *p, bool present) {
    if (present && !sees(p, ":") && !sees(p, "]")) return parse_expression(p);
    return new_leaf(p, NODE_LITERAL, (Value){.type = NONE});
}

static Node *parse_subscript(Parser *p, Node *subject) {
    Node *node = new_node(p, NODE_ITEM, subject);
    node->items = sees(p, ":") ? parse_bound(p, false) : parse_expression(p);
    if (accept(p, ":")) {
        node->kind = NODE_SLICE;
        node->items->next = parse_bound(p, true);
        node->items->next->next = parse_bound(p, accept(p, ":"));
    }
    expect(p, "]");
    return node;
}

static Node *parse_attribute(Parser *p, Node *subject) {
    Node *node = new_node(p, NODE_ATTRIBUTE, subject);
    node->value = expect_name(p);
    return node;
}

// x.0 is x[0].
static Node *parse_index(Parser *p, Node *subject) {
    if (p->literal.type != INTEGER) unexpected(p, "a name or an index");
    Node *node = new_node(p, NODE_ITEM, subject);
    node->items = parse_primary(p);
    return node;
}

static Node *parse_postfix(Parser *p) {
    for (Node *node = parse_primary(p);;) {
        if (accept(p, ".")) {
            node = p->kind == TOKEN_LITERAL ? parse_index(p, node) : parse_attribute(p, node);
        } else if (accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (sees(p, "(")) {
            node = parse_arguments(p, new_node(p, NODE_CALL, node));
        } else {
            return node;
        }
    }
}

static Node *parse_signed(Parser *p) {
    return accept(p, "-") ? new_node(p, NODE_NEGATE, parse_postfix(p)) : parse_postfix(p);
}

static Node *parse_builtin(Parser *p, Family family, Node *subject) {
    Node *node = new_node(p, family == TEST ? NODE_TEST : NODE_FILTER, subject);
    node->value = expect_name(p);
    node->builtin = builtin_find(family, node->value);
    if (sees(p, "(")) return parse_arguments(p, node);
    bool operand_follows = p->kind == TOKEN_NAME ? !sees(p, "else") && !sees(p, "or") && !sees(p, "and")
                                                 : p->kind == TOKEN_LITERAL || sees(p, "[") || sees(p, "{");
    if (family == TEST && operand_follows) node->items = parse_postfix(p);  // x is sameas false
    return node;
}

static Node *parse_filtered(Parser *p) {
    for (Node *node = parse_signed(p);;) {
        if (accept(p, "|")) {
            node = parse_builtin(p, FILTER, node);
        } else if (accept(p, "is")) {
            bool negated = accept(p, "not");
            node = parse_builtin(p, TEST, node);
            if (negated) node = new_node(p, NODE_NOT, node);
        } else {
            return node;
        }
    }
}

enum { BINDS_OR, BINDS_AND, BINDS_NOT, BINDS_COMPARISON, BINDS_SUM, BINDS_JOIN, BINDS_PRODUCT };

// Takes an operator of this strength, if one is next.
static bool accept_operator(Parser *p, int strength, Operator *op) {
    static const char *const spellings[] = {
        "+", "-", "~", "*", "/", "//", "%", "==", "!=", "<", "<=", ">", ">=", "in", "not", "and", "or"};
    static const Operator spans[][2] = {
        [BINDS_OR] = {OR, OR},         [BINDS_AND] = {AND, AND},    [BINDS_COMPARISON] = {EQUAL, NOT_IN},
        [BINDS_SUM] = {ADD, SUBTRACT}, [BINDS_JOIN] = {JOIN, JOIN}, [BINDS_PRODUCT] = {MULTIPLY, MODULO},
    };
    for (*op = spans[strength][0]; *op <= spans[strength][1]; ++*op) {
        if (!accept(p, spellings[*op])) continue;
        if (*op == NOT_IN) expect(p, "in");
        return true;
    }
    return false;
}

static Node *parse_operators(Parser *p, int strength);

static Node *parse_negation(Parser *p) {
    if (!accept(p, "not")) return parse_operators(p, BINDS_COMPARISON);
    run_descend(&p->run);
    Node *node = new_node(p, NODE_NOT, parse_negation(p));
    p->run.depth--;
    return node;
}

// An expression whose operators bind at least this strongly.
static Node *parse_operators(Parser *p, int strength) {
    if (strength > BINDS_PRODUCT) return parse_filtered(p);
    if (strength == BINDS_NOT) return parse_negation(p);
    Node *node = parse_operators(p, strength + 1), **chain = NULL;
    for (Operator op; accept_operator(p, strength, &op);) {
        Node *binary = new_node(p, NODE_BINARY, NULL);
        binary->op = op;
        binary->items = parse_operators(p, strength + 1);
        if (strength == BINDS_COMPARISON) {
            if (!chain) node = new_node(p, NODE_COMPARE, node);
            chain = link_node(chain ? chain : &node->items, binary);
        } else {
            binary->subject = node;
            node = binary;
        }
    }
    return node;
}

// No inline `if`: in a for tag, that word starts the loop's condition.
static Node *parse_condition(Parser *p) { return parse_operators(p, BINDS_OR); }

static Node *parse_expression(Parser *p) {
    run_descend(&p->run);
    Node *node = parse_condition(p);
    while (accept(p, "if")) {
        Node *choice = new_node(p, NODE_CHOICE, NULL);
        choice->body = node;
        choice->test = parse_condition(p);
        choice->otherwise = accept(p, "else") ? parse_expression(p) : NULL;
        node = choice;
    }
    p->run.depth--;
    return node;
}

// What `for` and `set` assign to: a name, or a namespace's attribute.
static Node *parse_target(Parser *p) {
    Node *node = parse_name(p);
    if (node->kind != NODE_NAME) run_fail(&p->run, "cannot assign to a constant");
    return accept(p, ".") ? parse_attribute(p, node) : node;
}

// ---- 3. Text ----------------------------------------------------------------

// The text from here to a tag, or to the end. "{%-" takes all white space before it, and "{%+" none.
// A bare "{%" or "{#" takes its line's indentation (Jinja's lstrip_blocks).
static Node *text_before(Parser *p, const char *tag) {
    Value text = source_between(p->at, tag), stripped = string_strip(&p->run, text, (Value){0}, RIGHT);
    if (*tag && tag[2] == '-') {
        text = stripped;
    } else if (*tag && tag[1] != '{' && tag[2] != '+') {
        const char *line = tag;
        while (line > p->at + stripped.length && line[-1] != '\n') line--;
        if (line == p->start || line[-1] == '\n') text = source_between(p->at, line);
    }
    Node *node = text.length ? new_node(p, NODE_PRINT, new_leaf(p, NODE_LITERAL, text)) : NULL;
    move_to(p, tag);
    return node;
}

// "-%}" takes all white space after it, and "+%}" none. A bare "%}" or "#}" takes a newline (trim_blocks).
static void skip_after_tag(Parser *p, char sign, bool trims) {
    if (sign == '-') move_to(p, after_space(p, p->at));
    if (sign != '-' && sign != '+' && trims && *p->at == '\n') move_to(p, p->at + 1);
}

static const char *after_opener(const char *tag) { return tag + 2 + (tag[2] == '-' || tag[2] == '+'); }

static void open_tag(Parser *p) {
    p->closer = p->at[1] == '{' ? "}}" : "%}";
    p->brackets = 0;
    p->at = after_opener(p->at);
    advance(p);
}

static void close_tag(Parser *p) {
    if (p->kind != TOKEN_END) unexpected(p, *p->closer == '%' ? "'%}'" : "'}}'");
    skip_after_tag(p, *p->spelling.text, *p->closer == '%');
}

static void skip_comment(Parser *p) {
    const char *inside = after_opener(p->at), *closer = inside;
    while (*closer && !(closer[0] == '#' && closer[1] == '}')) closer++;
    if (!*closer) run_fail(&p->run, "a comment has no end");
    move_to(p, closer + 2);
    skip_after_tag(p, closer > inside ? closer[-1] : 0, true);
}

static const char *find_tag(const char *at) {
    while (*at && !(at[0] == '{' && (at[1] == '{' || at[1] == '%' || at[1] == '#'))) at++;
    return at;
}

// ---- 4. Statements ----------------------------------------------------------

static Node *parse_statement(Parser *p, const char *awaited);

// Statements up to a tag that ends or divides a block, whose name is then the current token.
// `awaited` is the name of the block's last tag, or NULL for the whole template.
static Node *parse_statements(Parser *p, const char *awaited, int first_line) {
    Node *first = NULL, **tail = &first;
    for (;;) {
        Node *node = text_before(p, find_tag(p->at));
        if (node) tail = link_node(tail, node);
        if (p->at == p->end) {
            p->run.line = first_line;
            if (awaited) run_fail(&p->run, "the block that starts here has no '%s'", awaited);
            return first;
        }
        if (p->at[1] == '#') {
            skip_comment(p);
            continue;
        }
        open_tag(p);
        bool prints = *p->closer == '}';
        if (!prints && awaited && (sees(p, awaited) || sees(p, "else") || sees(p, "elif"))) return first;
        node =
            prints ? new_node(p, NODE_PRINT, parse_tuple(p, parse_expression)) : parse_statement(p, awaited);
        tail = link_node(tail, node);
        close_tag(p);
    }
}

static Node *parse_body(Parser *p, const char *awaited) {
    int line = p->run.line;
    close_tag(p);
    run_descend(&p->run);
    Node *body = parse_statements(p, awaited, line);
    p->run.depth--;
    return body;
}

// The body of a loop, or of something that `break` and `continue` cannot leave, and its closing tag.
static Node *parse_closed_body(Parser *p, const char *awaited, bool is_loop) {
    bool in_loop = p->in_loop;
    p->in_loop = is_loop;
    Node *body = parse_body(p, awaited);
    p->in_loop = in_loop;
    expect(p, awaited);
    return body;
}

static Node *parse_if(Parser *p) {
    Node *first = NULL, **branch = &first;
    do {
        *branch = new_node(p, NODE_IF, NULL);
        (*branch)->test = parse_condition(p);
        (*branch)->body = parse_body(p, "endif");
        branch = &(*branch)->otherwise;
    } while (accept(p, "elif"));
    if (accept(p, "else")) *branch = parse_body(p, "endif");
    expect(p, "endif");
    return first;
}

static Node *parse_for(Parser *p) {
    Node *node = new_node(p, NODE_FOR, NULL);
    node->target = parse_tuple(p, parse_target);
    expect(p, "in");
    node->subject = parse_condition(p);
    node->test = accept(p, "if") ? parse_expression(p) : NULL;
    node->body = parse_closed_body(p, "endfor", true);
    return node;
}

// A body whose output is a value. Its filters, if any, stand in the opening tag.
static Node *parse_block(Parser *p, bool filtered, const char *awaited) {
    Node *block = new_node(p, NODE_BLOCK, NULL), *node = block;
    for (; filtered; filtered = accept(p, "|")) node = parse_builtin(p, FILTER, node);
    block->body = parse_closed_body(p, awaited, false);
    return node;
}

static Node *parse_set(Parser *p) {
    Node *node = new_node(p, NODE_SET, NULL);
    node->target = parse_tuple(p, parse_target);
    node->subject =
        accept(p, "=") ? parse_tuple(p, parse_expression) : parse_block(p, accept(p, "|"), "endset");
    return node;
}

static Node *parse_macro(Parser *p) {
    Node *macro = new_leaf(p, NODE_MACRO, expect_name(p)), *set = new_node(p, NODE_SET, macro);
    set->target = new_leaf(p, NODE_NAME, macro->value);
    for (Node *n = parse_arguments(p, macro)->items; n; n = n->next)
        if (n->kind != NODE_NAME && n->kind != NODE_KEYWORD) run_fail(&p->run, "a parameter must be a name");
    macro->body = parse_closed_body(p, "endmacro", false);
    return set;
}

static Node *parse_statement(Parser *p, const char *awaited) {
    if (accept(p, "if")) return parse_if(p);
    if (accept(p, "for")) return parse_for(p);
    if (accept(p, "set")) return parse_set(p);
    if (accept(p, "macro")) return parse_macro(p);
    if (accept(p, "filter")) return new_node(p, NODE_PRINT, parse_block(p, true, "endfilter"));
    // This one marks the assistant's text for training.
    if (accept(p, "generation")) return new_node(p, NODE_PRINT, parse_block(p, false, "endgeneration"));
    if (sees(p, "break") || sees(p, "continue")) {
        if (!p->in_loop) run_fail(&p->run, "'%.*s' is not directly inside a loop", SHOWN(p->spelling));
        return new_node(p, string_is(expect_name(p), "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    }
    if (!awaited) run_fail(&p->run, "unknown tag '%.*s'", SHOWN(p->spelling));
    run_fail(&p->run, "unknown tag '%.*s' before '%s'", SHOWN(p->spelling), awaited);
}

// Jinja reads CR LF and a lone CR as LF, and drops one newline at the very end.
static void copy_source(Parser *p, Slice source) {
    char *copy = run_allocate(&p->run, 2 * source.length + 1), *end = copy;
    for (size_t i = 0; i < source.length; i++) {
        char c = source.data[i];
        if (c == '\n' && i && source.data[i - 1] == '\r') continue;
        if (!c) *end++ = '\xc0';
        *end++ = c == '\r' ? '\n' : c ? c : '\x80';
    }
    if (end > copy && end[-1] == '\n') *--end = 0;
    p->start = p->at = copy;
    p->end = end;
}

static Template *parse_template(Parser *p, Slice source) {
    if (setjmp(p->run.escape)) {
        run_release(&p->run, 0);
        return NULL;
    }
    copy_source(p, source);
    Node *body = parse_statements(p, NULL, 1);
    return duplicate(&(Template){body, p->run.blocks}, sizeof(Template));
}

Template *jinja_parse(Slice source, Error *error) {
    if (source.length > JINJA_MAX_SOURCE) {
        error_set(error, "the template has %zu bytes; the limit is %d", source.length, JINJA_MAX_SOURCE);
        return NULL;
    }
    size_t valid = utf8_valid_prefix(source.data, source.length);
    if (valid < source.length) {
        error_set(error, "the template is not UTF-8 at byte %zu", valid);
        return NULL;
    }
    Text scratch = {0};
    Parser p = {.run = {.error = error, .line = 1, .out = &scratch, .max_depth = MAX_NESTING}};
    p.run.max_memory = p.run.max_steps = SIZE_MAX;  // both are linear in the source, which has its limit
    Template *t = parse_template(&p, source);
    text_free(&scratch);
    return t;
}

void jinja_free(Template *t) {
    if (t) run_release(&(Run){.blocks = t->blocks}, 0);
    free(t);
}
