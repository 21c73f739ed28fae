/* help.c: --help, and `ponder manual`. Both are written from the tables of commands and flags, so neither can
 * fall behind the program.
 *
 *   1. --help
 *   2. The man page */
#include <ctype.h>

#include "api/commands.h"

static const char model_forms[] = "MODEL is a folder, a .gguf file, or a Hugging Face name or URL, such as\n"
                                  "Qwen/Qwen3-0.6B-FP8. It is downloaded when it is first used.\n";

// ---- 1. --help --------------------------------------------------------------

enum { HELP_COLUMN = 32, HELP_WIDTH = 80 };

void print_commands(FILE *file, const Command *commands) {
    fputs("ponder " PONDER_VERSION ": an LLM inference engine and server\n\n", file);
    for (const Command *c = commands; c->name; c++)
        fprintf(file, "  ponder %-11s %-14s %s\n", c->name, c->arguments, c->purpose);
    fprintf(file, "\n%sEach command has --help.\n", model_forms);
}

// Prints the words in the right-hand column. The line so far has `column` characters.
static void print_beside(const char *words, int column) {
    while (*words) {
        int length = (int)strcspn(words, " ");
        if (column + 1 + length > HELP_WIDTH) {
            putchar('\n');
            column = 0;
        }
        column += printf("%*s%.*s", MAX(HELP_COLUMN - column, 1), "", length, words);
        words += length + strspn(words + length, " ");
    }
    putchar('\n');
}

void print_help(const Command *c) {
    printf("usage: ponder %s %s%s[flags]\n\n%s.\n", c->name, c->arguments, *c->arguments ? " " : "",
           c->purpose);

    const char *topic = NULL;
    ShownFlag flag = {0};
    int place = 0;
    while (next_shown_flag(&flag, &place, c->bit)) {
        if (flag.topic != topic) printf("\n%s:\n", flag.topic);
        topic = flag.topic;

        // A name of one letter is worth knowing. Other engines' names are left to the man page.
        int column = printf("  %s", flag.name);
        if (flag.short_name) column += printf(", %s", flag.short_name);
        if (flag.value) column += printf(" %s", flag.value);

        // A long flag has its line to itself.
        print_beside(flag.help, column < HELP_COLUMN - 1 ? column : HELP_WIDTH);
    }
}

// ---- 2. The man page --------------------------------------------------------
// It is in roff, where a line that begins with a dot is a command, and a backslash begins an escape.

typedef struct {
    const char *term, *meaning;
} Definition;

static const Definition variables[] = {
    {"PONDER_MODELS", "where models are kept, as with --download-dir"},
    {"PONDER_API_KEY", "the key that the server requires, as with --api-key"},
    {"PONDER_SIMD", "the instruction set to use, in place of the best that the CPU has"},
    {"PONDER_HISTORY",
     "the file for the lines typed in chats (~/.local/state/ponder/history); empty for none"},
    {"HF_TOKEN", "a Hugging Face token, for gated and private models"},
    {"HF_ENDPOINT", "a mirror of the Hugging Face hub"},
    {"NO_COLOR", "if it is set, thoughts are not dimmed and the lens has no colour"},
    {0},
};

static const Definition statuses[] = {
    {"0", "success"},
    {"1", "the command failed"},
    {"2", "the command line was wrong"},
    {0},
};

static const Definition examples[] = {
    {"ponder chat HuggingFaceTB/SmolLM3-3B -q int4", "talk with a small thinking model, in 4 bits"},
    {"git diff | ponder run MODEL \"Describe this change\"", "answer a prompt about piped text"},
    {"slow-command | ponder run MODEL \"Sum up\" -", "the same, however long the text takes to come"},
    {"ponder serve MODEL --port 8080", "serve the API at http://127.0.0.1:8080/v1, and a chat page at /"},
    {"source <(ponder completions bash)", "let this shell's Tab key complete commands, flags and models"},
    {0},
};

// roff would set a bare hyphen or apostrophe as punctuation, which cannot be pasted into a shell.
static void print_roff(const char *text) {
    for (const char *c = text; *c; c++) {
        switch (*c) {
        case '-': fputs("\\-", stdout); break;
        case '\'': fputs("\\(aq", stdout); break;
        case '\\': fputs("\\e", stdout); break;
        default: putchar(*c);
        }
    }
}

static void print_roff_line(const char *text) {
    if (*text == '.') fputs("\\&", stdout);
    print_roff(text);
    putchar('\n');
}

// Opens an item of a list: what is typed as it stands is bold, and what the user fills in is italic.
static void print_term(const char *fixed, const char *variable) {
    fputs(".TP\n\\fB", stdout);
    print_roff(fixed);
    if (variable && *variable) {
        fputs(islower((uint8_t)*variable) ? " " : "\\fR \\fI", stdout);
        print_roff(variable);
    }
    puts("\\fR");
}

static void print_definitions(const char *heading, const Definition *list) {
    printf(".SH %s\n", heading);
    for (const Definition *d = list; d->term; d++) {
        print_term(d->term, NULL);
        print_roff_line(d->meaning);
    }
}

static void print_flag_item(const ShownFlag *flag, const Command *commands) {
    print_term(flag->name, flag->value);
    print_roff_line(flag->help);

    // Who has it, and its other names.
    puts(".br");
    const char *separator = "For ";
    for (const Command *c = commands; c->name; c++) {
        if (!(flag->commands & c->bit)) continue;
        printf("%s%s", separator, c->name);
        separator = ", ";
    }
    puts(".");
    if (*flag->other_names) {
        fputs("Also ", stdout);
        print_roff_line(flag->other_names);
    }
}

static void print_flag_section(const Command *commands) {
    puts(
        ".SH OPTIONS\n"
        "A default is in parentheses. The names are those of vLLM, and many of SGLang and llama.cpp work too.");

    const char *topic = NULL;
    ShownFlag flag = {0};
    int place = 0;
    while (next_shown_flag(&flag, &place, ~0)) {
        if (flag.topic != topic) printf(".SS %s\n", flag.topic);
        topic = flag.topic;
        print_flag_item(&flag, commands);
    }
}

bool command_manual(Settings *s, Error *error) {
    (void)error;
    puts(".TH PONDER 1 \"\" \"ponder " PONDER_VERSION "\"\n"
         ".nh\n"    // no hyphenation,
         ".ad l\n"  // and a ragged right edge
         ".SH NAME\n"
         "ponder \\- an LLM inference engine and server\n"
         ".SH SYNOPSIS\n"
         "\\fBponder\\fR \\fICOMMAND\\fR [\\fIMODEL\\fR] [\\fIflags\\fR]\n"
         ".SH DESCRIPTION\n"
         "ponder runs language models as they are published, on a CPU or a GPU.\n"
         ".PP");
    print_roff(model_forms);

    puts(".SH COMMANDS");
    for (const Command *c = s->commands; c->name; c++) {
        print_term(c->name, c->arguments);
        print_roff_line(c->purpose);
    }

    print_flag_section(s->commands);
    print_definitions("ENVIRONMENT", variables);
    print_definitions("EXIT STATUS", statuses);
    print_definitions("EXAMPLES", examples);
    return true;
}
