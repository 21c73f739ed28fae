/* Preloaded into a server, this acts a client that reads nothing of a large reply. No real time passes: each
 * wait for room is logged, and ends at once.
 *
 * Just after such a socket has filled, Linux finds a little more room in it, but too little to end a poll. A
 * server that comes upon that room only at the end of its timeout takes it for progress, and waits again. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>

enum { LARGE = 100000, LITTLE = 100 };

static int n_waits, room = LITTLE;

ssize_t send(int socket, const void *bytes, size_t length, int flags) {
    if (length < LARGE) return sendto(socket, bytes, length, flags, NULL, 0);
    if (!room) {
        errno = EAGAIN;
        return -1;
    }
    room = 0;
    return sendto(socket, bytes, LITTLE, flags, NULL, 0);
}

// Under its own name it would take on glibc's declaration, which says that `sockets` is never read.
int logged_poll(struct pollfd *sockets, nfds_t count, int ms) __asm__("poll");

int logged_poll(struct pollfd *sockets, nfds_t count, int ms) {
    if (count != 1 || sockets->events != POLLOUT) {
        struct timespec limit = {.tv_sec = ms / 1000, .tv_nsec = ms % 1000 * 1000000L};
        return ppoll(sockets, count, ms < 0 ? NULL : &limit, NULL);
    }

    fprintf(stderr, "waited %d ms\n", ms);
    n_waits++;
    if (n_waits == 1) room = LITTLE;
    return 0;
}
