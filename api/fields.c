/* fields.c: reads a request's fields, each of one type and range. */
#include "api/fields.h"

#include <stdarg.h>
#include <stdio.h>

void problem_set(Problem *p, int status, const char *name, const char *format, ...) {
    if (p->status) return;
    p->status = status;
    snprintf(p->field, sizeof p->field, "%s", name ? name : "");

    va_list arguments;
    va_start(arguments, format);
    vsnprintf(p->error.message, sizeof p->error.message, format, arguments);
    va_end(arguments);
}

// A request that can never be served must not be taken for a passing fault, which clients would try again.
Problem problem_of_shortage(Shortage why) {
    Problem p = {.code = SHORTAGE_CODE};
    if (why == WORK_IS_GREEDY) {
        problem_set(&p, 413, NULL, "%s. Ask for less at once, or raise --request-memory-bytes",
                    shortage_text(why));
    } else {
        problem_set(&p, 503, NULL, "%s. Try again shortly", shortage_text(why));
    }
    return p;
}

// The message may quote the client, who must not be able to forge a line of the log.
void problem_log(const Problem *problem) {
    char room[6 * sizeof(Error) + 8];  // as if every byte needed an escape
    Text message = text_in(room, sizeof room);
    json_quote(&message, slice_of(problem->error.message));
    for (size_t i = 0; i < message.length; i++)
        if ((uint8_t)message.data[i] > '~') message.data[i] = '?';
    fprintf(stderr, "ponder: %d %s\n", problem->status, message.data);
}

// A field may be of one of these types,
static const char *describe_scalar(int types) {
    if (types & cJSON_String) return "a string";
    if (types & cJSON_Number) return "a number";
    return types & JSON_BOOL ? "true or false" : "";
}

// or of one of these.
static const char *describe_container(int types) {
    if (types & cJSON_Array) return "a list";
    return types & cJSON_Object ? "an object" : "";
}

cJSON *field(Problem *p, const cJSON *object, const char *name, int types) {
    cJSON *value = json_get(object, name);
    if (!value || value->type & types) return value;

    const char *scalar = describe_scalar(types);
    const char *container = describe_container(types);
    problem_set(p, 400, name, "%s must be %s%s%s", name, scalar, *scalar && *container ? " or " : "",
                container);
    return NULL;
}

bool field_bool(Problem *p, const cJSON *object, const char *name, bool otherwise) {
    const cJSON *value = field(p, object, name, JSON_BOOL);
    return value ? cJSON_IsTrue(value) : otherwise;
}

const char *field_string(Problem *p, const cJSON *object, const char *name, const char *otherwise) {
    const cJSON *value = field(p, object, name, cJSON_String);
    return value ? value->valuestring : otherwise;
}

double field_number(Problem *p, const cJSON *object, const char *name, double otherwise, double least,
                    double most) {
    const cJSON *value = field(p, object, name, cJSON_Number);
    if (!value) return otherwise;
    if (value->valuedouble >= least && value->valuedouble <= most) return value->valuedouble;

    problem_set(p, 400, name, "%s must be from %.10g to %.10g, not %.10g", name, least, most,
                value->valuedouble);
    return otherwise;
}

// With INT32_MAX as the most, anything larger means the same: no limit.
int field_int(Problem *p, const cJSON *object, const char *name, int otherwise, int least, int most) {
    double value = fmin(json_number(object, name, 0), INT32_MAX);
    if (value != floor(value)) problem_set(p, 400, name, "%s must be a whole number", name);
    if (value == most) return most;
    return (int)field_number(p, object, name, otherwise, least, most);
}

bool field_tokens(Tokens *out, Problem *p, const cJSON *list, const char *name) {
    const cJSON *item;
    cJSON_ArrayForEach (item, list) {
        int64_t id;
        if (!json_integer(&id, item) || id < 0 || id > INT32_MAX)
            return refuse(p, name, "%s must hold token ids: whole numbers from 0", name);
        PUSH(out, (int)id);
    }
    return true;
}
