/* http.c: the fuzzer of request.c, started from seeds that are whole HTTP requests. */
#include "request.c"
