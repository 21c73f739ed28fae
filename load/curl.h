/* curl.h: one HTTP request, made by the curl program, with its reply read here. */
#ifndef PONDER_CURL_H
#define PONDER_CURL_H

#include <sys/types.h>

#include "lib/base.h"

typedef struct {
    const char *url;
    Slice headers;  // lines, each with its newline. They may hold a secret
    bool head;      // ask for the reply's headers alone
    int patience;   // seconds of silence, after which the reply counts as stalled
} CurlRequest;

typedef struct {
    pid_t pid;
    int output, complaints;  // curl's stdout and stderr
    int patience;
    bool stalled;
} Curl;

// Call it before starting threads. If it succeeds, curl_finish must follow.
bool curl_start(Curl *curl, const CurlRequest *request, Error *error);

// The output is the headers of each reply on the way, redirects included, and then the last one's body.
// This gives some bytes of it, or none at its end and after a stall.
size_t curl_read(Curl *curl, char *bytes, size_t room);

typedef struct {          // what stopped a request, for a caller that did not get all it wanted
    bool has_failed;      // curl complained, or the reply stalled
    bool is_unreachable;  // it could not even begin: the address is wrong, or there is no network
    Error why;
} CurlEnd;

CurlEnd curl_finish(Curl *curl);  // ends curl

void url_decode(Text *out, Slice text);  // appends it, with each %XX as its byte

#endif
