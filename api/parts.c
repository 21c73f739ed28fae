/* parts.c: the parts of a message's content, as text for the model.
 *
 * A client sends its whole history with every request. So a picture that was refused once would be refused
 * on every later turn, and the session would be over. Here a part gives whatever text it holds, and if it
 * holds none, the model is told what was there:
 *
 *   {"type": "image", "source": {...}}   ->   [image left out: this model reads only text]
 *
 *   1. Paragraphs
 *   2. Files and records
 *   3. Parts
 *   4. Sealed thoughts */
#include "api/parts.h"

#include "lib/base64.h"

// ---- 1. Paragraphs ----------------------------------------------------------

void add_paragraph(Text *out, const char *text) {
    if (!*text) return;
    if (out->length) text_put(out, "\n\n");
    text_put(out, text);
}

// Some of a client's text, cut between two characters.
static void put_briefly(Text *out, const char *text) {
    enum { MOST_BYTES = 100 };
    text_add(out, text, utf8_valid_prefix(text, strnlen(text, MOST_BYTES)));
}

// The formats have a dozen names for these.
static const char *plain_name(const char *type) {
    static const char *const media[] = {"image", "screenshot", "audio", "video", "file"};
    for (size_t i = 0; i < COUNT(media); i++)
        if (strstr(type, media[i])) return media[i];
    return type;
}

void add_note(Text *out, const char *type, const char *name) {
    add_paragraph(out, "[");
    put_briefly(out, plain_name(type));
    if (*name) text_put_char(out, ' ');
    put_briefly(out, name);
    text_put(out, " left out: this model reads only text]");
}

// ---- 2. Files and records ---------------------------------------------------

// Takes base64, bare or in a data URL. Returns whether it holds text, whatever it is called.
static bool decode_text_file(Text *text, const char *data) {
    const char *comma = strchr(data, ',');
    const char *code = comma ? comma + 1 : data;
    if (starts_with(code, "JVBER")) return false;  // "%PDF", which may be all ASCII and yet is not its text

    if (!base64_decode(text, code) || !text->length) return false;
    return strlen(text->data) == text->length && utf8_valid_prefix(text->data, text->length) == text->length;
}

static bool add_file(Text *out, const char *name, const char *data) {
    Text text = {0};
    bool is_text = decode_text_file(&text, data);
    if (is_text) {
        add_paragraph(out, name);
        add_paragraph(out, text.data);
    }
    text_free(&text);
    return is_text;
}

// Anthropic's document has a source of plain text, of parts, or of a file.
static bool add_document(Text *out, const cJSON *document, Problem *p) {
    const cJSON *source = json_get(document, "source");
    const char *title = json_string(document, "title", "");
    bool is_readable = json_is(source, "type", "text") || json_is(source, "type", "content");
    if (is_readable) {
        add_paragraph(out, title);
        add_parts(out, json_get(source, json_is(source, "type", "text") ? "data" : "content"), p);
    } else {
        is_readable = add_file(out, title, json_string(source, "data", ""));
    }
    add_paragraph(out, json_string(document, "context", ""));
    return is_readable;
}

bool is_bookkeeping(const char *member) {
    static const char *const names[] = {
        "type",        "id",        "status",    "execution",     "caller",
        "fingerprint", "signature", "citations", "cache_control", "prompt_cache_breakpoint"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (!strcmp(member, names[i])) return true;
    return has_suffix(member, "_id") || starts_with(member, "encrypted_") || starts_with(member, "internal_");
}

static bool is_encoded_media(const cJSON *member) {
    if (!cJSON_IsString(member)) return false;
    return !strcmp(member->string, "data") || !strcmp(member->string, "image_url") ||
           starts_with(member->valuestring, "data:");
}

static void put_member(Text *out, const cJSON *member) {
    text_printf(out, "%s%s: ", out->length ? "\n" : "", member->string);
    if (cJSON_IsString(member)) {
        text_put(out, member->valuestring);
    } else {
        json_write(out, member, NULL);
    }
}

static bool holds_parts(const cJSON *member) {
    return cJSON_IsObject(member) || (cJSON_IsArray(member) && cJSON_IsObject(member->child));
}

void add_record(Text *out, const cJSON *record) {
    const size_t before = out->length;
    const cJSON *member;
    cJSON_ArrayForEach (member, record) {
        if (is_bookkeeping(member->string) || cJSON_IsNull(member)) continue;
        if (holds_parts(member)) {
            add_parts(out, member, &(Problem){0});  // the vendor wrote it, so no fault in it is the client's
        } else if (is_encoded_media(member)) {
            add_note(out, member->string, "");
        } else {
            put_member(out, member);
        }
    }

    // Such as {"type": "timeout"}.
    if (out->length == before) add_paragraph(out, json_string(record, "type", ""));
}

// What a tool that the vendor runs has found or printed, such as web_search_result.
static bool is_record(const cJSON *part) {
    static const char *const endings[] = {"_result", "_error", "_state", "logs", "exit", "timeout"};
    const char *type = json_string(part, "type", "");
    if (json_get(part, "file_type") && !json_is(part, "file_type", "text")) return false;
    for (size_t i = 0; i < COUNT(endings); i++)
        if (has_suffix(type, endings[i])) return true;
    return !*type || !strcmp(type, "tool_reference");
}

// ---- 3. Parts ---------------------------------------------------------------

static bool is_text_type(const char *type) {
    return !strcmp(type, "text") || has_suffix(type, "_text") || !strcmp(type, "refusal");
}

// OpenAI's chat format has a file's members one level down.
static const cJSON *file_of(const cJSON *part) {
    return json_get(part, "file") ? json_get(part, "file") : part;
}

// Codex passes one agent's words to another as encrypted_content, trusting that the server has encrypted
// them. Ours are as the model wrote them. OpenAI's are Fernet tokens, which all begin alike.
static const char *text_of(const cJSON *part) {
    const char *passed = json_string(part, "encrypted_content", "");
    if (json_is(part, "type", "encrypted_content") && !starts_with(passed, "gAAAA")) return passed;
    return json_string(part, "text", json_string(part, "refusal", NULL));
}

// Returns whether the part could be read.
static bool add_readable(Text *out, const cJSON *part, Problem *p) {
    const char *type = json_string(part, "type", "");
    const char *text = text_of(part);
    const cJSON *file = file_of(part);

    if (cJSON_IsString(part)) {
        add_paragraph(out, part->valuestring);
    } else if (text) {
        add_paragraph(out, text);
    } else if (is_text_type(type) || !cJSON_IsObject(part)) {
        problem_set(p, 400, "messages", "messages holds a part of a message's content that has no text");
    } else if (!strcmp(type, "document")) {
        return add_document(out, part, p);
    } else if (json_get(file, "file_data")) {
        return add_file(out, json_string(file, "filename", ""), json_string(file, "file_data", ""));
    } else if (is_record(part)) {
        add_record(out, part);
    } else {
        return false;
    }
    return true;
}

void add_part(Text *out, const cJSON *part, Problem *p) {
    if (add_readable(out, part, p)) return;
    const char *name = json_string(file_of(part), "filename", json_string(part, "title", ""));
    add_note(out, json_string(part, "type", ""), name);
}

void add_parts(Text *out, const cJSON *content, Problem *p) {
    if (!cJSON_IsArray(content)) {
        if (content) add_part(out, content, p);
        return;
    }
    for (const cJSON *part = content->child; part; part = part->next) add_part(out, part, p);
}

// With no history to lose, an error serves the client better than an answer about a picture unseen.
void check_lone_question(const cJSON *messages, Problem *p) {
    const cJSON *question = cJSON_IsArray(messages) ? messages->child : NULL;
    while (question && (json_is(question, "role", "system") || json_is(question, "role", "developer")))
        question = question->next;
    if (!question || question->next || !json_is(question, "role", "user")) return;

    const cJSON *parts = json_get(question, "content");
    const cJSON *part;
    cJSON_ArrayForEach (part, parts) {
        Text unused = {0};
        if (!add_readable(&unused, part, p))
            problem_set(p, 400, "messages",
                        "messages asks about content of the type '%.40s', which holds no text: "
                        "this server reads no images, audio or binary files",
                        json_string(part, "type", ""));
        text_free(&unused);
    }
}

// ---- 4. Sealed thoughts -----------------------------------------------------
// A client may ask not to be shown a thought, and yet the model needs it on the next turn of a tool loop. The
// vendors send it encrypted. Here it is only encoded, so that any replica can read it and none stores it.

#define SEAL "ponder thought "

void seal_thought(Text *out, Slice thought) {
    Text plain = {0};
    text_put(&plain, SEAL);
    json_quote(&plain, thought);
    base64_encode(out, text_slice(&plain));
    text_free(&plain);
}

// It comes from the client, so it is parsed as strictly as the request's own strings.
void unseal_thought(Text *out, const char *sealed) {
    Text plain = {0};
    if (base64_decode(&plain, sealed) && starts_with(text_slice(&plain).data, SEAL "\"")) {
        cJSON *thought = json_parse(plain.data + strlen(SEAL), plain.length - strlen(SEAL), &(Error){0});
        if (thought) add_paragraph(out, thought->valuestring);
        cJSON_Delete(thought);
    }
    text_free(&plain);
}
