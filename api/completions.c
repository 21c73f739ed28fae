/* completions.c: `ponder completions`, which prints the script that a shell runs when Tab is pressed.
 *
 * The scripts are written from the tables of commands and flags. Only the models are looked up when the key
 * is pressed, by `ponder list`.
 *
 *   1. What to offer
 *   2. bash
 *   3. zsh */
#include "api/commands.h"

// ---- 1. What to offer -------------------------------------------------------

#define MODEL_NAMES "list --json 2>/dev/null | sed -n 's/.*\"name\": *\"\\([^\"]*\\)\".*/\\1/p'"

typedef enum { OFFER_NOTHING, OFFER_WORDS, OFFER_FILES, OFFER_FOLDERS, OFFER_MODELS } Offer;

// Goes by the way that the help shows a value or an argument. Any words are added with spaces between.
static Offer offer_for(Text *words, const char *value) {
    if (starts_with(value, "FILE")) return OFFER_FILES;
    if (starts_with(value, "FOLDER")) return OFFER_FOLDERS;
    if (starts_with(value, "MODEL")) return OFFER_MODELS;

    if (!strcmp(value, "LEVEL")) {
        for (int i = 0; i < N_EFFORTS; i++) text_printf(words, "%s%s", i ? " " : "", effort_names[i]);
    } else if (strchr(value, '|')) {
        for (const char *c = value; *c; c++) text_put_char(words, (char)(*c == '|' ? ' ' : *c));
    }
    return words->length ? OFFER_WORDS : OFFER_NOTHING;
}

// `actions` has a shell's way to make each offer. The words go between `actions[OFFER_WORDS]` and `end`.
static void print_offer(const char *value, const char *const *actions, const char *end) {
    Text words = {0};
    Offer offer = offer_for(&words, value);
    fputs(actions[offer], stdout);
    if (offer == OFFER_WORDS) printf("%s%s", words.data, end);
    text_free(&words);
}

// ---- 2. bash ----------------------------------------------------------------
// The script keeps to bash 3.2, which macOS has, and needs no other package.

static const char bash_opening[] =
    "# Completions for ponder in bash. Try them with: source <(ponder completions bash)\n"
    "\n"
    "# Offers the lines of its input that begin as the word does. Bash replaces only what follows a colon.\n"
    "_ponder_lines() {\n"
    "    local line kept=${word%\"${word##*:}\"}\n"
    "    while IFS= read -r line; do\n"
    "        if [[ $line == \"$word\"* ]]; then COMPREPLY+=(\"${line#\"$kept\"}\"); fi\n"
    "    done\n"
    "}\n"
    "_ponder_words() { _ponder_lines < <(printf '%s\\n' \"$@\"); }\n"
    "_ponder_files() { compopt -o default 2>/dev/null || _ponder_lines < <(compgen -f -- \"$word\"); }\n"
    "_ponder_folders() { compopt -o dirnames 2>/dev/null || _ponder_lines < <(compgen -d -- \"$word\"); }\n"
    "_ponder_models() {\n"
    "    _ponder_lines < <(\"${program/#\\~/$HOME}\" " MODEL_NAMES ")\n"
    "    if ((${#COMPREPLY[@]} == 0)); then _ponder_files; fi\n"
    "}\n\n";

static const char bash_closing[] =
    "_ponder() {\n"
    "    # Bash cuts words at = and :. Leave out the one, and join them again at the other.\n"
    "    local program=$1 words=() piece i\n"
    "    for ((i = 1; i <= COMP_CWORD; i++)); do\n"
    "        piece=${COMP_WORDS[i]}\n"
    "        if [[ $piece == = ]]; then\n"
    "            if ((i == COMP_CWORD)); then words+=(''); fi\n"
    "        elif ((i > 1)) && [[ $piece == : || ${COMP_WORDS[i - 1]} == : ]]; then\n"
    "            words[${#words[@]} - 1]+=$piece\n"
    "        else\n"
    "            words+=(\"$piece\")\n"
    "        fi\n"
    "    done\n"
    "\n"
    "    # Is the last word a flag's value, a flag, or the first argument?\n"
    "    local last=$((${#words[@]} - 1))\n"
    "    local command=${words[0]} word=${words[last]} offer= arguments=0\n"
    "    for ((i = 1; i < last; i++)); do\n"
    "        if [[ $offer ]]; then\n"
    "            offer=\n"
    "        elif [[ ${words[i]} == -* ]]; then\n"
    "            _ponder_find \"$command ${words[i]}\"\n"
    "        else\n"
    "            arguments=$((arguments + 1))\n"
    "        fi\n"
    "    done\n"
    "    if ((last == 0)); then\n"
    "        _ponder_find commands\n"
    "    elif [[ ! $offer && $word != -* ]] && ((arguments == 0)); then\n"
    "        _ponder_find \"$command argument\"\n"
    "    elif [[ ! $offer ]]; then\n"
    "        _ponder_find \"$command flags\"\n"
    "    fi\n"
    "\n"
    "    COMPREPLY=()\n"
    "    eval \"$offer\"\n"
    "}\n"
    "complete -F _ponder ponder\n";

static void print_bash_offer(const char *value) {
    static const char *const actions[] = {[OFFER_NOTHING] = ":",
                                          [OFFER_WORDS] = "_ponder_words ",
                                          [OFFER_FILES] = "_ponder_files",
                                          [OFFER_FOLDERS] = "_ponder_folders",
                                          [OFFER_MODELS] = "_ponder_models"};
    fputs(") offer='", stdout);
    print_offer(value, actions, "");
    puts("' ;;");
}

static void print_bash_command(const Command *c) {
    printf("    '%s argument'", c->name);
    print_bash_offer(c->arguments);

    // Each flag that takes a value, under all its names.
    Text names = {0};
    ShownFlag flag = {0};
    int place = 0;
    while (next_shown_flag(&flag, &place, c->bit)) {
        text_printf(&names, " %s", flag.name);
        if (!flag.value) continue;

        printf("    '%s %s'", c->name, flag.name);
        for (const char *name = flag.other_names; *name; name += strspn(name, " ")) {
            int length = (int)strcspn(name, " ");
            printf(" | '%s %.*s'", c->name, length, name);
            name += length;
        }
        print_bash_offer(flag.value);
    }

    printf("    '%s flags') offer='_ponder_words%s' ;;\n", c->name, text_slice(&names).data);
    text_free(&names);
}

static void print_bash(const Command *commands) {
    fputs(bash_opening, stdout);
    fputs("_ponder_find() {\n    case $1 in\n    commands) offer='_ponder_words", stdout);
    for (const Command *c = commands; c->name; c++) printf(" %s", c->name);
    puts(" --help --version' ;;");

    for (const Command *c = commands; c->name; c++) print_bash_command(c);
    fputs("    esac\n}\n\n", stdout);
    fputs(bash_closing, stdout);
}

// ---- 3. zsh -----------------------------------------------------------------
// zsh's own _arguments does the work, given a line for each flag: '--name=[help]:VALUE:action'.

static const char zsh_opening[] =
    "#compdef ponder\n"
    "# Completions for ponder in zsh. Try them, after compinit, with: source <(ponder completions zsh)\n"
    "\n"
    "_ponder_models() {\n"
    "    local -a models=(${(f)\"$(${~program} " MODEL_NAMES ")\"})\n"
    "    compadd -M 'm:{a-z}={A-Z} l:|=*' -a models || _files -g '*.gguf(-.)'\n"
    "}\n"
    "\n"
    "_ponder() {\n"
    "    local program=$words[1]\n"
    "    local -a subcommands=(\n";

static const char zsh_middle[] = "    )\n"
                                 "    if ((CURRENT == 2)); then\n"
                                 "        _describe command subcommands\n"
                                 "        return\n"
                                 "    fi\n"
                                 "\n"
                                 "    shift words\n"
                                 "    ((CURRENT--))\n"
                                 "    case $words[1] in\n";

static const char zsh_closing[] =
    "    esac\n"
    "}\n"
    "\n"
    "# In a folder of $fpath, this file is run as the function itself.\n"
    "if [[ $funcstack[1] == _ponder ]]; then _ponder \"$@\"; else compdef _ponder ponder; fi\n";

// For use between single quotes.
static void print_zsh_text(const char *text) {
    for (const char *c = text; *c; c++) {
        if (*c == '\'') {
            fputs("'\\''", stdout);
        } else {
            if (strchr("[]:\\", *c)) putchar('\\');
            putchar(*c);
        }
    }
}

static void print_zsh_offer(const char *value) {
    static const char *const actions[] = {[OFFER_NOTHING] = " ",
                                          [OFFER_WORDS] = "(",
                                          [OFFER_FILES] = "_files",
                                          [OFFER_FOLDERS] = "_files -/",
                                          [OFFER_MODELS] = "_ponder_models"};
    putchar(':');
    print_zsh_text(value);
    putchar(':');
    print_offer(value, actions, ")");
}

// The star lets a flag be given more than once.
static void print_zsh_flag(const char *name, const ShownFlag *flag) {
    printf(" \\\n        '*%s%s[", name, flag->value && name[1] == '-' ? "=" : "");
    print_zsh_text(flag->help);
    putchar(']');
    if (flag->value) print_zsh_offer(flag->value);
    putchar('\'');
}

static void print_zsh_command(const Command *c) {
    printf("    %s) _arguments -S", c->name);
    if (*c->arguments) {
        fputs(" '1", stdout);
        print_zsh_offer(c->arguments);
        putchar('\'');
    }
    if (strstr(c->arguments, "PROMPT")) fputs(" '2::PROMPT: '", stdout);

    ShownFlag flag = {0};
    int place = 0;
    while (next_shown_flag(&flag, &place, c->bit)) {
        print_zsh_flag(flag.name, &flag);
        if (flag.short_name) print_zsh_flag(flag.short_name, &flag);
    }
    puts(" ;;");
}

static void print_zsh(const Command *commands) {
    fputs(zsh_opening, stdout);
    for (const Command *c = commands; c->name; c++) {
        printf("        '%s:", c->name);
        print_zsh_text(c->purpose);
        puts("'");
    }

    fputs(zsh_middle, stdout);
    for (const Command *c = commands; c->name; c++) print_zsh_command(c);
    fputs(zsh_closing, stdout);
}

bool command_completions(Settings *s, Error *error) {
    const char *shell = s->shell ? s->shell : "";
    if (!strcmp(shell, "bash")) {
        print_bash(s->commands);
    } else if (!strcmp(shell, "zsh")) {
        print_zsh(s->commands);
    } else {
        return fail(error, "which shell? There are completions for bash and zsh");
    }
    return true;
}
