/* remote.h: questions to the Hugging Face hub, or to a mirror of it, about one model. */
#ifndef PONDER_REMOTE_H
#define PONDER_REMOTE_H

#include "lib/sha256.h"
#include "load/curl.h"
#include "load/places.h"

typedef struct {     // what the hub says of a file
    int status;      // HTTP's; 0 if the headers did not all come
    int64_t size;    // of the whole file; -1 if not told
    int64_t first;   // where in the file the body begins,
    int64_t length;  // and the body's length; -1 if not told
    char commit[COMMIT_LENGTH + 1];
    char label[128];   // the ETag, which changes whenever the file does
    HexDigest sha256;  // or empty

    double pause;         // the seconds that it asks us to wait
    bool was_redirected;  // the status is that of the last server on the way
    bool is_linked;       // the hub has the file, and pointed to where it is stored
    bool is_from_hub;     // the last reply names the commit, as only the hub's own do
    bool is_html;
} HubHeaders;

Path remote_name(void);  // for messages: the hub's address, without what may be secret in it
bool remote_is_offline(void);

// Asks about a file without fetching it. On success the status is 200 or 404.
bool remote_ask(HubHeaders *h, const Download *d, const char *name);
bool remote_has(bool *exists, const Download *d, const char *name);  // the same, for that alone
// For a file in whose place something else came: whether that is how this server says that there is none.
bool remote_lacks(const Download *d, const char *name, const HubHeaders *h);

// Adds the names of all the repository's files, and gives their commit if the hub names one.
bool remote_list(FileNames *names, char commit[COMMIT_LENGTH + 1], const Download *d);

// Asks for a file from byte `first` on, and reads up to its body. If it succeeds, curl_finish must follow.
bool remote_get(Curl *curl, HubHeaders *h, const Download *d, const char *name, int64_t first);

// These two say what is wrong with a reply, and are false.
bool remote_fail_with_status(const Download *d, const char *name, int status);
bool remote_fail_with_page(const Download *d, const char *name);

bool remote_is_page(const HubHeaders *h);  // the reply is a web page, such as one for signing in
bool remote_is_busy(int status);           // the same request may well succeed later
// Tells of the fault in d->error, counts it, and waits. It is false if there have been enough tries.
bool remote_pause(int *failures, const Download *d, double asked_seconds);

#endif
