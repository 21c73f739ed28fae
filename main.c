/* main.c: the table of commands. api/commands.h says where each one lives. */
#include <errno.h>
#include <stdio.h>

#include "api/commands.h"

enum { EXIT_OK, EXIT_FAILED, EXIT_BAD_USAGE };

typedef struct {
    const char *name, *arguments;
    int bit;  // by which the flags know it
    CommandFunction *run;
    const char *purpose;
} Command;

// clang-format off
static const Command commands[] = {
    {"serve", "MODEL", SERVE, command_serve,
     "Serve the model over HTTP, in OpenAI's protocol"},
    {"chat", "MODEL", CHAT, command_chat,
     "Talk with it in the terminal"},
    {"run", "MODEL [PROMPT]", RUN, command_run,
     "Print one reply. The prompt may come on stdin; thinking goes to stderr"},
    {"pull", "MODEL", PULL, command_pull,
     "Download it, and print its folder"},
    {"list", "", LIST_MODELS, command_list,
     "Show the models on this machine"},
    {"rm", "MODEL", REMOVE, command_rm,
     "Delete what ponder downloaded or made of it"},
    {"trace", "MODEL [PROMPT]", TRACE, command_trace,
     "Show what happens inside the model as it reads the prompt"},
    {"tokenize", "MODEL", TOKENIZE, command_tokenize,
     "Turn the text on stdin into a JSON array of token ids"},
    {"template", "MODEL", TEMPLATE, command_template,
     "Turn the chat request on stdin into the prompt that the model would see"},
    {"bench", "MODEL", BENCH, command_bench,
     "Time the model, the stream or the tokenizer"},
    {"perplexity", "MODEL", PERPLEXITY, command_perplexity,
     "Measure how well it predicts the text on stdin"},
};
// clang-format on

static void print_commands(FILE *file) {
    fputs("ponder " PONDER_VERSION ": an LLM inference engine and server\n\n", file);
    for (const Command *c = commands; c < commands + COUNT(commands); c++)
        fprintf(file, "  ponder %-10s %-14s  %s\n", c->name, c->arguments, c->purpose);
    fputs(
        "\nMODEL is a folder or a Hugging Face name, such as Qwen/Qwen3-0.6B-FP8. Each command has --help.\n",
        file);
}

static bool carry_out(const Command *c, Settings *settings, Error *error) {
    if (settings->help) {
        printf("usage: ponder %s %s [flags]\n\n%s.\n\n", c->name, c->arguments, c->purpose);
        print_flags(c->bit);
    } else if (!c->run(settings, error)) {
        return false;
    }

    // A full disk or a closed pipe may show only now.
    if (fflush(stdout) || ferror(stdout)) return fail(error, "cannot write the output: %s", strerror(errno));
    return true;
}

static int run_command(const Command *c, char **arguments) {
    Settings settings;
    Error error;
    int status = EXIT_OK;
    if (!settings_read(&settings, c->bit, arguments, &error)) {
        status = EXIT_BAD_USAGE;
    } else if (!carry_out(c, &settings, &error)) {
        status = EXIT_FAILED;
    }

    if (status != EXIT_OK) show_error(&error);
    settings_free(&settings);
    return status;
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    for (const Command *c = commands; c < commands + COUNT(commands); c++)
        if (!strcmp(name, c->name)) return run_command(c, argv + 2);

    if (!strcmp(name, "--version")) {
        int written = puts("ponder " PONDER_VERSION);
        return written < 0 ? EXIT_FAILED : EXIT_OK;
    }
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        print_commands(stdout);
        return EXIT_OK;
    }

    if (*name) fprintf(stderr, "ponder: %s is not a command\n\n", name);
    print_commands(stderr);
    return EXIT_BAD_USAGE;
}
