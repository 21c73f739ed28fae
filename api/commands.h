/* commands.h: the command line. main.c has the table of commands, and these files do their work:
 *
 *   flags.c        the arguments -> Settings
 *   pasted.c       other engines' flags, whose values need translating
 *   help.c         --help and `manual`, from the tables of commands and flags
 *   completions.c  `completions`, from the same
 *   console.c      standard input and output (console.h)
 *   service.c      Settings -> a loaded model; `serve` and `pull`
 *   terminal.c     one reply, shown as it comes (terminal.h)
 *   one_shot.c     `run`
 *   repl.c         `chat`, with saved_chat.c for its files, editor.c for its lines and keyboard.c for its
 * keys filters.c      `tokenize` and `template` measure.c      `bench` and `perplexity`, with roofline.c for
 * the machine's limits divergence.c   `perplexity --against` trace.c        `trace` shelf.c        `list` and
 * `rm` */
#ifndef PONDER_COMMANDS_H
#define PONDER_COMMANDS_H

#include <stdio.h>

#include "api/api.h"
#include "api/console.h"

// One bit for each command, so that a flag can say which ones it belongs to.
enum {
    SERVE = 1 << 0,
    CHAT = 1 << 1,
    RUN = 1 << 2,
    PULL = 1 << 3,
    TOKENIZE = 1 << 4,
    TEMPLATE = 1 << 5,
    BENCH = 1 << 6,
    PERPLEXITY = 1 << 7,
    TRACE = 1 << 8,
    LIST_MODELS = 1 << 9,
    REMOVE = 1 << 10,
    COMPLETIONS = 1 << 11,
    MANUAL = 1 << 12,
};

typedef enum { SUITE_MODEL, SUITE_STREAM, SUITE_TOKENIZER } Suite;

typedef struct Command Command;

typedef struct {
    const char *model, *prompt;
    const char *download_dir;
    bool help;

    // The model, and the requests to it.
    Options engine;
    Service service;
    cJSON *overrides;     // of config.json,
    Text overrides_text;  // and the same as text, for the engine's Options
    bool has_rope_scale;  // llama.cpp's flag for a factor was given
    const char *chat_template;
    cJSON *fields, *variables;             // defaults for requests, and for the template
    bool neutral_sampling;                 // the checkpoint's advice is ignored
    bool expects_thoughts, expects_calls;  // a flag named a parser for them

    // serve
    ServerOptions server;
    cJSON *origins;  // that CORS allows
    Text api_key;    // what server.api_key points to
    bool log_requests, no_log;
    int log_requests_level;

    // run and chat
    const char *system;
    bool raw;
    bool wants_stdin;  // a - was among the arguments

    // trace
    bool lens, as_chat;
    const char *output;

    // tokenize
    bool pieces, decode;

    // bench and perplexity
    bool json;
    Suite suite;
    int prompt_tokens, decode_tokens, streams, depth, window;
    const char *against;

    // completions and manual
    const char *shell;
    const Command *commands;  // main.c's table
} Settings;

typedef bool CommandFunction(Settings *s, Error *error);

struct Command {  // the table of them ends with a row of zeros
    const char *name, *arguments;
    int bit;  // by which the flags know it
    CommandFunction *run;
    const char *purpose;
};

typedef struct {        // a flag, as users are told of it
    const char *topic;  // the heading that it stands under
    char name[64];
    const char *other_names;  // with spaces between, or ""
    const char *short_name;   // the one of those that has a single letter, or NULL
    const char *value;        // a word such as N or FILE, or choices as a|b|c. NULL if it takes none
    const char *help;
    int commands;
} ShownFlag;

// flags.c
bool settings_read(Settings *s, int command, char **arguments, Error *error);
void settings_free(Settings *s);  // with the model, if one was loaded
// Steps through the flags that any of these commands has. `flag` and `place` start as zeros.
bool next_shown_flag(ShownFlag *flag, int *place, int commands);

// help.c
void print_commands(FILE *file, const Command *commands);
void print_help(const Command *c);

// pasted.c
typedef enum { HONOURED, NOT_HONOURED, BAD_VALUE } Translation;
Translation pasted_translate(Settings *s, const char *flag, const cJSON *value, Error *error);
void pasted_conclude(Settings *s);  // after the last flag

// service.c
bool service_open(Settings *s, Error *error);  // fills in s->service

// divergence.c
bool print_divergence(const Settings *s, Slice text, Error *error);

CommandFunction command_serve, command_pull, command_run, command_chat;
CommandFunction command_tokenize, command_template, command_bench, command_perplexity;
CommandFunction command_trace, command_list, command_rm, command_completions, command_manual;

#endif
