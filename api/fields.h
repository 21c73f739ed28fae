/* fields.h: a request's fields, each of one type and range, and the problem with the first that is not. */
#ifndef PONDER_FIELDS_H
#define PONDER_FIELDS_H

#include "core.h"
#include "lib/account.h"
#include "lib/json.h"

// ---- Problems: the first one stands, so a reader of many fields need test only once, at the end ----

#define SHORTAGE_CODE "out_of_memory"

typedef struct {
    int status;  // HTTP's; 0 while all is well
    char field[64];
    const char *code;
    Error error;
} Problem;

PRINTF_LIKE(4) void problem_set(Problem *p, int status, const char *field, const char *format, ...);
Problem problem_of_shortage(Shortage why);
void problem_log(const Problem *problem);  // a line on stderr. It allocates nothing
#define refuse(p, ...) (problem_set(p, 400, __VA_ARGS__), false)

// A member that is absent or null gives NULL, or `otherwise`. One of a wrong type or range is a problem.
enum { JSON_BOOL = cJSON_True | cJSON_False };
cJSON *field(Problem *p, const cJSON *object, const char *name, int types);
bool field_bool(Problem *p, const cJSON *object, const char *name, bool otherwise);
const char *field_string(Problem *p, const cJSON *object, const char *name, const char *otherwise);
double field_number(Problem *p, const cJSON *object, const char *name, double otherwise, double least,
                    double most);
int field_int(Problem *p, const cJSON *object, const char *name, int otherwise, int least, int most);
bool field_tokens(Tokens *out, Problem *p, const cJSON *list, const char *name);

#endif
