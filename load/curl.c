/* curl.c: runs the curl program for one HTTP request.
 *
 * curl does TLS, proxies and redirects. It writes no file: its output is read here, which gives one place for
 * the time limit, the size check and a full disk.
 *
 *   ponder --- the request's headers ---> stdin    one socket, both ways
 *          <-- headers, then the body --- stdout
 *          <-- why it failed ------------ stderr   a pipe
 *
 * The request's headers go by stdin because any user of the machine can read a program's arguments. */
#include "load/curl.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "lib/account.h"
#include "lib/progress.h"

#ifdef __APPLE__
extern char **environ;
#endif

enum { OURS, THEIRS };  // the two ends of a socket pair or a pipe
enum { MAX_COMPLAINT = 255 };

// This and spawn return 0, or the errno of what failed. The input is small, so it fits the socket's buffer.
static int open_channels(int talk[2], int complaints[2], Slice input) {
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, talk) != 0) return errno;
    if (pipe(complaints) != 0) return errno;

    if (write(talk[OURS], input.data, input.length) < 0) return errno;
    if (shutdown(talk[OURS], SHUT_WR) != 0) return errno;

    // If curl inherited our end, it would not notice when this process is killed.
    fcntl(talk[OURS], F_SETFD, FD_CLOEXEC);
    return 0;
}

static int spawn(pid_t *pid, const CurlRequest *request, int talk, int complaints) {
    // curl drops Authorization when a redirect leaves the host; --disable keeps ~/.curlrc from changing that.
    // clang-format off
    char *arguments[] = {
        "curl", "--disable", "--silent", "--show-error", "--no-buffer", "--globoff",
        "--location", "--max-redirs", "10", "--proto", "=https,http", "--proto-default", "https",
        "--suppress-connect-headers", request->head ? "--head" : "--include",
        "--user-agent", "ponder", "--header", "@-", "--url", (char *)request->url, NULL,
    };
    // clang-format on

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    int fault = posix_spawn_file_actions_adddup2(&files, talk, STDIN_FILENO);
    if (!fault) fault = posix_spawn_file_actions_adddup2(&files, talk, STDOUT_FILENO);
    if (!fault) fault = posix_spawn_file_actions_adddup2(&files, complaints, STDERR_FILENO);

    if (!fault) fault = posix_spawnp(pid, arguments[0], &files, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    return fault;
}

static void release_curl(void *curl) { curl_finish(curl); }

bool curl_start(Curl *curl, const CurlRequest *request, Error *error) {
    int talk[2] = {-1, -1};
    int complaints[2] = {-1, -1};
    pid_t pid = 0;
    int fault = open_channels(talk, complaints, request->headers);
    if (!fault) fault = spawn(&pid, request, talk[THEIRS], complaints[THEIRS]);

    // curl has its own copies of its ends.
    close(talk[THEIRS]);
    close(complaints[THEIRS]);

    if (fault) {
        close(talk[OURS]);
        close(complaints[OURS]);
        if (fault == ENOENT) return fail(error, "downloading needs the curl program, which is not on PATH");
        return fail(error, "cannot start curl: %s", strerror(fault));
    }

    *curl = (Curl){
        .pid = pid, .output = talk[OURS], .complaints = complaints[OURS], .patience = request->patience};
    hold(curl, release_curl);
    return true;
}

// False after a stall. A long wait shows as such.
static bool wait_for_output(const Curl *curl) {
    enum { GLANCE_MILLISECONDS = 1000 };
    struct pollfd output = {.fd = curl->output, .events = POLLIN};
    const double began = clock_seconds();
    Progress progress = progress_start();

    bool is_ready = false;
    for (double waited = 0; !is_ready && waited < curl->patience;) {
        if (waited > 0)
            progress_show(&progress, "  waiting for the server, %.0f s of %d", waited, curl->patience);
        is_ready = poll(&output, 1, GLANCE_MILLISECONDS) > 0;
        waited = clock_seconds() - began;
    }
    progress_end(&progress);
    return is_ready;
}

size_t curl_read(Curl *curl, char *bytes, size_t room) {
    for (;;) {
        curl->stalled = !wait_for_output(curl);
        if (curl->stalled) return 0;

        // Only a signal is a reason to read again.
        ssize_t length = read(curl->output, bytes, room);
        if (length >= 0) return length;
        if (errno != EINTR) return 0;
    }
}

// A complaint begins "curl: (CODE)". `man curl` lists the codes.
static bool tells_of_no_way_there(const char *complaint) {
    enum {
        PROTOCOL = 1,
        URL = 3,
        PROXY = 5,
        HOST = 6,
        CONNECT = 7,
        REDIRECTS = 47,
        CERTIFICATE = 60,
        CA = 77
    };
    static const int codes[] = {PROTOCOL, URL, PROXY, HOST, CONNECT, REDIRECTS, CERTIFICATE, CA};
    if (!starts_with(complaint, "curl: (")) return false;

    const long code = strtol(complaint + strlen("curl: ("), NULL, 10);
    for (size_t i = 0; i < COUNT(codes); i++)
        if (code == codes[i]) return true;
    return false;
}

CurlEnd curl_finish(Curl *curl) {
    let_go(curl);
    kill(curl->pid, SIGKILL);
    waitpid(curl->pid, NULL, 0);

    // The reason is a stall, or else the first line of curl's complaint.
    CurlEnd end = {0};
    fcntl(curl->complaints, F_SETFL, O_NONBLOCK);
    ssize_t length = read(curl->complaints, end.why.message, MAX_COMPLAINT);
    end.has_failed = curl->stalled || length > 0;
    if (curl->stalled) {
        error_set(&end.why, "nothing arrived for %d s", curl->patience);
    } else if (length <= 0) {
        error_set(&end.why, "the reply was cut short or malformed");
    } else {
        end.is_unreachable = tells_of_no_way_there(end.why.message);
    }

    // It may quote what a server sent, so it ends at any control character.
    char *c = end.why.message;
    while (isprint((unsigned char)*c)) c++;
    *c = 0;

    close(curl->output);
    close(curl->complaints);
    return end;
}

void url_decode(Text *out, Slice text) {
    for (size_t i = 0; i < text.length; i++) {
        const char *at = text.data + i;
        if (*at == '%' && i + 2 < text.length && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            text_put_char(out, (char)strtol((char[]){at[1], at[2], 0}, NULL, 16));
            i += 2;
        } else {
            text_put_char(out, *at);
        }
    }
}
