/* main.c: the table of commands. api/commands.h says where each one lives. */
#include <errno.h>
#include <stdio.h>

#include "api/commands.h"
#include "lib/threads.h"

enum { EXIT_OK, EXIT_FAILED, EXIT_BAD_USAGE };

// clang-format off
static const Command commands[] = {
    {"serve", "MODEL", SERVE, command_serve,
     "Serve a model in OpenAI's protocol"},
    {"chat", "MODEL", CHAT, command_chat,
     "Talk with a model in the terminal"},
    {"run", "MODEL [PROMPT]", RUN, command_run,
     "Answer the prompt, any piped text, or both"},
    {"pull", "MODEL", PULL, command_pull,
     "Download a model, and print its folder"},
    {"list", "", LIST_MODELS, command_list,
     "Show the models on this machine"},
    {"rm", "MODEL", REMOVE, command_rm,
     "Delete what ponder downloaded or made of it"},
    {"trace", "MODEL [PROMPT]", TRACE, command_trace,
     "Show what happens inside, layer by layer"},
    {"tokenize", "MODEL", TOKENIZE, command_tokenize,
     "Turn the text on stdin into token ids"},
    {"template", "MODEL", TEMPLATE, command_template,
     "Turn the chat request on stdin into a prompt"},
    {"bench", "MODEL", BENCH, command_bench,
     "Time the model, the stream or the tokenizer"},
    {"perplexity", "MODEL", PERPLEXITY, command_perplexity,
     "Measure how well it predicts a text on stdin"},
    {"completions", "bash|zsh", COMPLETIONS, command_completions,
     "Print the script for a shell's Tab key"},
    {"manual", "", MANUAL, command_manual,
     "Print the man page"},
    {0},
};
// clang-format on

static const Command *find_command(const char *name) {
    for (const Command *c = commands; c->name; c++)
        if (!strcmp(name, c->name)) return c;
    return NULL;
}

static bool carry_out(const Command *c, Settings *settings, Error *error) {
    settings->commands = commands;
    if (settings->help) {
        print_help(c);
    } else if (!c->run(settings, error)) {
        return false;
    }

    // A full disk or a closed pipe may show only now.
    if (fflush(stdout) || ferror(stdout)) return fail(error, "cannot write the output: %s", strerror(errno));
    return true;
}

typedef struct {
    const Command *command;
    char **arguments;
    int status;
} Invocation;

static void invoke(void *invocation) {
    Invocation *call = invocation;
    Settings settings;
    Error error;
    if (!settings_read(&settings, call->command->bit, call->arguments, &error)) {
        call->status = EXIT_BAD_USAGE;
    } else if (!carry_out(call->command, &settings, &error)) {
        call->status = EXIT_FAILED;
    }

    if (call->status != EXIT_OK) show_error(&error);
    settings_free(&settings);
}

// A command that runs out of memory ends like any other that fails. So chat gives the terminal back.
static int run_command(const Command *c, char **arguments) {
    spare_address_space();
    Invocation call = {.command = c, .arguments = arguments, .status = EXIT_OK};
    Error error;
    if (attempt_alone(invoke, &call, &error)) return call.status;

    fprintf(stderr, "ponder: %s\n", error.message);
    return EXIT_FAILED;
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "";
    const Command *command = find_command(name);
    if (command) return run_command(command, argv + 2);

    if (!strcmp(name, "--version")) {
        int written = puts("ponder " PONDER_VERSION);
        return written < 0 ? EXIT_FAILED : EXIT_OK;
    }
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        const Command *subject = argc > 2 ? find_command(argv[2]) : NULL;
        if (subject) return run_command(subject, (char *[]){"--help", NULL});
        print_commands(stdout, commands);
        return EXIT_OK;
    }

    if (*name) fprintf(stderr, "ponder: %s is not a command\n\n", name);
    print_commands(stderr, commands);
    return EXIT_BAD_USAGE;
}
