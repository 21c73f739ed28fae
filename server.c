/* server.c: sockets, HTTP, server-sent events and routes.
 *
 * A client opens a connection and sends a request, as text. The server sends back a reply in the same form: a
 * first line, some headers, an empty line and a body.
 *
 *   POST /v1/completions HTTP/1.1            HTTP/1.1 200 OK
 *   Content-Length: 15                       Content-Type: application/json
 *                                    ->      Content-Length: 312
 *   {"prompt":"Hi"}
 *                                            {"choices":[{"text":" there", ...
 *
 * Each connection has a thread that reads a request, calls its handler and writes the reply, and sleeps when
 * it must wait. So a slow client holds up only its own thread: the model runs on another. Every wait has a
 * time limit, and every size a bound.
 *
 *   1. Routes        which function answers which path
 *   2. Receiving     a socket -> bytes, which lib/http.c parses
 *   3. Sending       a whole reply, or a stream
 *   4. Access        who may ask
 *   5. A connection  its life, request after request
 *   6. Listening     accept, until told to stop */
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/api.h"
#include "lib/http.h"
#include "lib/threads.h"

enum { THREAD_STACK = 2 << 20 };  // bytes

// ---- 1. Routes --------------------------------------------------------------
// A handler knows nothing of sockets. It is given an Exchange (api/api.h), reads the JSON in x->body, and
// either writes x->out or sets x->problem. To add a route, write such a function and give it a row.

typedef struct {
    const char *method, *path;  // a * in a path matches anything
    Handler *handler;
    ErrorWriter *write_error;  // NULL for OpenAI's form of an error
    bool open;                 // it needs no API key
} Route;

static const Route routes[] = {
    {"POST", "/v1/chat/completions", .handler = serve_chat_completion},
    {"POST", "/v1/completions", .handler = serve_completion},
    {"POST", "/v1/responses", .handler = serve_responses, .write_error = write_responses_error},
    {"POST", "/v1/messages", .handler = serve_messages, .write_error = write_anthropic_error},
    {"POST", "/v1/messages/count_tokens", .handler = serve_count_tokens,
     .write_error = write_anthropic_error},
    {"GET", "/v1/models", .handler = serve_models},
    {"GET", "/v1/models/*", .handler = serve_models},
    {"POST", "/tokenize", .handler = serve_tokenize},
    {"POST", "/detokenize", .handler = serve_detokenize},
    {"GET", "/tokenizer_info", .handler = serve_tokenizer_info},
    {"GET", "/", .handler = serve_page, .open = true},
    {"GET", "/health", .handler = serve_health, .open = true},
    {"GET", "/version", .handler = serve_version, .open = true},
    {"GET", "/metrics", .handler = serve_metrics, .open = true},
    {"POST", "/v1/chat/completions/render", .handler = serve_chat_completion},  // gives only the prompt's ids
    {"POST", "/v1/completions/render", .handler = serve_completion},
    {"POST", "/v1/responses/render", .handler = serve_responses},
    {"POST", "/v1/messages/render", .handler = serve_messages, .write_error = write_anthropic_error},
};

// A client's base URL may lack the /v1, or have it though the client adds its own.
static const char *without_version(const char *path) {
    while (starts_with(path, "/v1/") || starts_with(path, "//")) path = strchr(path + 1, '/');
    return path;
}

static const Route *find_route(const char *path) {
    for (const Route *route = routes; route < routes + COUNT(routes); route++)
        if (!fnmatch(without_version(route->path), without_version(path), 0)) return route;
    return NULL;
}

// ---- 2. Receiving -----------------------------------------------------------

typedef struct {  // what all connections share
    const ServerOptions *options;
    const Service *service;
    bool is_local;  // only this machine can connect
    int most_connections;

    pthread_mutex_t lock;  // over n_connections
    pthread_cond_t emptied;
    int n_connections;
} Server;

typedef struct {
    Exchange x;  // first, so that a pointer to it is also a pointer to the connection
    Server *server;
    int socket;
    atomic_bool gone;  // the client has left, or has been given up on
    char buffer[16384];
    HttpSource source;  // the part of the buffer that is not yet parsed
    double deadline;    // when the wait for more must end

    // The request at hand, and its reply.
    HttpRequest request;
    const Route *route;
    Text outgoing;    // the bytes of the next write
    size_t n_unsent;  // the first so many of those were left over from the last
    bool head_sent, keep_open, origin_allowed;
} Connection;

// To stop the server, a byte is written to this pipe. Nobody reads it, so it wakes every thread that polls.
static int stop_pipe[2] = {-1, -1};

static bool is_stopping(void) {
    return poll(&(struct pollfd){.fd = stop_pipe[0], .events = POLLIN}, 1, 0) > 0;
}

// Notes why the request is refused, and is false: `return reject(...)`.
#define reject(c, status, ...) (problem_set(&(c)->x.problem, status, NULL, __VA_ARGS__), false)

// TCP carries bytes, not messages: one recv may bring half a request, or two. This sees to it that at least
// one byte is unread. An idle connection, one between requests, also gives up when the server stops.
static bool wait_for_bytes(Connection *c, bool idle) {
    while (!c->source.unread.length && !c->gone) {
        // poll sleeps until a descriptor can be read, or the time is up. It passes over a negative one.
        struct pollfd waits[] = {{.fd = c->socket, .events = POLLIN},
                                 {.fd = idle ? stop_pipe[0] : -1, .events = POLLIN}};
        double seconds = fmax(c->deadline - clock_seconds(), 0);
        int n_ready = poll(waits, 2, (int)ceil(1000 * seconds));
        if (n_ready < 0 && errno == EINTR) continue;  // a signal came
        if (n_ready == 0 && !idle) return reject(c, 408, "the request did not arrive in time");

        // recv gives 0 bytes once the client has closed its end.
        ssize_t n = waits[0].revents ? recv(c->socket, c->buffer, sizeof c->buffer, 0) : 0;
        c->source.unread = (Slice){c->buffer, MAX(n, 0)};
        c->gone = n <= 0;
    }
    return !c->gone;
}

// The parser calls these two: when it needs bytes, and when it has added some to the body.
static bool receive(void *connection) { return wait_for_bytes(connection, false); }

static bool count_body(void *connection, size_t bytes) {
    // A body may take long, so long as it keeps coming: each 10 kB earns it another second.
    Connection *c = connection;
    c->deadline = fmin(c->deadline + (double)bytes / 10000, clock_seconds() + c->server->options->timeout);
    return true;
}

// ---- 3. Sending -------------------------------------------------------------

// Sends c->outgoing, and leaves in it what could not be sent. A client that takes nothing for the time limit
// is dropped. The model's thread sends tokens in mid-stream (api/relay.c says why), and it may not wait.
static void send_outgoing(Connection *c, bool may_wait) {
    Text *out = &c->outgoing;
    size_t done = 0;
    double timeout = c->server->options->timeout, waited = 0;
    while (done < out->length && !c->gone) {
        ssize_t sent = send(c->socket, out->data + done, out->length - done, 0);
        if (sent >= 0) {
            done += sent;
            waited = 0;
        } else if (errno != EAGAIN || waited >= timeout) {
            c->gone = true;
        } else if (may_wait) {  // in short waits, since poll wakes only when much room has come free
            poll(&(struct pollfd){.fd = c->socket, .events = POLLOUT}, 1, (int)ceil(1000 * timeout / 16));
            waited += timeout / 16;
        } else {
            break;
        }
    }

    if (done) memmove(out->data, out->data + done, out->length - done);
    out->length -= done;
    c->n_unsent = out->length;
}

// Writes a reply's first line, and the headers that do not depend on how its body is sent.
static void begin_head(Connection *c, int status) {
    Text *head = &c->outgoing;
    const char *content_type = c->x.content_type ? c->x.content_type : "application/json";
    if (c->x.streaming) content_type = "text/event-stream; charset=utf-8";
    if (is_stopping()) c->keep_open = false;
    http_begin_reply(head, status, content_type, c->keep_open);
    if (status == 405) text_printf(head, "Allow: %s\r\n", c->route->method);
    if (c->origin_allowed) http_allow_origin(head, &c->request);
}

static void send_whole(Connection *c, int status) {
    Exchange *x = &c->x;
    begin_head(c, status);
    text_printf(&c->outgoing, "Content-Length: %zu\r\n\r\n", x->out.length);
    if (strcmp(c->request.method, "HEAD")) text_add(&c->outgoing, x->out.data, x->out.length);
    send_outgoing(c, true);
}

// A streamed reply is one whose body is sent bit by bit, as the tokens come. The body is a series of
// server-sent events (SSE), each a line "data: ..." and an empty line. The handler writes those to x.out, and
// flushes before it waits for more. The body's length is not known in advance, so it goes in HTTP chunks,
// each with its own size in hexadecimal. One of size 0 is the end:
//
//   15\r\n  data: {"text":"Hi"}\n\n  \r\n      e\r\n  data: [DONE]\n\n  \r\n      0\r\n\r\n
//
// HTTP/1.0 has no chunks: there the events go bare, and the stream ends when the connection closes.
static void send_chunk(Connection *c, bool last, bool may_wait) {
    Text *events = &c->x.out, *out = &c->outgoing;
    bool chunked = c->request.is_http_1_1;

    // The head goes with the first chunk. Until then, a handler can still refuse with any status.
    if (!c->head_sent) {
        if (!chunked) c->keep_open = false;
        begin_head(c, 200);
        text_put(out, "X-Accel-Buffering: no\r\n");  // asks a proxy not to hold the events back
        if (chunked) text_put(out, "Transfer-Encoding: chunked\r\n");
        text_put(out, "\r\n");
    }

    if (chunked) {
        if (events->length) http_put_chunk(out, text_slice(events));
        if (last) text_put(out, "0\r\n\r\n");
    } else {
        text_add(out, events->data, events->length);
    }
    events->length = 0;
    c->head_sent = true;
    send_outgoing(c, may_wait);
}

// A client that leaves must not keep the model working, and there are two ways to notice. A stream finds
// that a write fails. But nothing is written while a request is queued, or if it is not streamed, so the
// other way is to ask the socket whether the client has closed its end.
static bool flush_stream(Exchange *x, bool may_wait) {
    Connection *c = (Connection *)x;
    send_chunk(c, false, may_wait);
    return !c->gone && !c->outgoing.length;
}

static bool client_left(void *exchange) {
    Connection *c = exchange;
    return c->gone || has_hung_up(c->socket);
}

// Sends what the handler has left in the exchange: a whole reply, the end of a stream, or a problem.
static void send_reply(Connection *c) {
    Exchange *x = &c->x;
    if (x->problem.status) {
        // The error takes the reply's place. But a stream that has begun can only end with it, as an event.
        if (!c->head_sent) {
            text_truncate(&x->out, 0);
            x->content_type = NULL;
            x->streaming = false;
        } else if (!x->streaming) {
            c->gone = true;  // and a whole reply that has begun can only break off
        }
        ErrorWriter *write_error =
            c->route && c->route->write_error ? c->route->write_error : write_openai_error;
        write_error(x, c->head_sent);
        if (x->service->log_level) problem_log(&x->problem);
    }

    if (x->streaming || c->head_sent) {
        send_chunk(c, true, true);
    } else {
        send_whole(c, x->problem.status ? x->problem.status : 200);
    }
}

// The request was cut short for want of memory, perhaps in the middle of a line. Saying so must need none.
static void send_shortage(Connection *c, Shortage why) {
    c->outgoing.length = c->n_unsent;
    send_outgoing(c, true);

    char body[4096], reply[HTTP_MAX_HEAD + 2 * sizeof body];  // a reply's headers may repeat the request's
    c->x.out = text_in(body, sizeof body);
    c->outgoing = text_in(reply, sizeof reply);
    c->x.problem = problem_of_shortage(why);
    send_reply(c);
}

// ---- 4. Access --------------------------------------------------------------

// Any web page can make a browser send a request to localhost. But the browser then names the page's site in
// the Origin header, and leaves the server to decide (CORS). Other clients send no such header.
static bool check_origin(Connection *c) {
    const ServerOptions *options = c->server->options;
    const char *origin = http_header(&c->request, HTTP_ORIGIN);
    if (!*origin) return true;

    const cJSON *item;
    cJSON_ArrayForEach (item, options->origins) {
        const char *allowed = cJSON_GetStringValue(item);
        if (allowed && (!strcmp(allowed, "*") || !strcmp(allowed, origin))) c->origin_allowed = true;
    }
    if (c->origin_allowed) return true;

    // Our own chat page comes from the host that it calls. But another site can seem to, by pointing its name
    // at 127.0.0.1 (DNS rebinding). So a server that only its address protects trusts no name but localhost.
    bool trusts_names = !c->server->is_local || options->api_key;
    if (http_is_same_origin(&c->request, trusts_names)) return true;
    return reject(c, 403, "web pages of the origin %.100s may not call this server. See --allowed-origins",
                  origin);
}

static bool check_access(Connection *c) {
    const HttpRequest *r = &c->request;
    const Route *route = c->route;
    if (!check_origin(c)) return false;
    if (!route) return reject(c, 404, "there is no route %.100s", r->path);

    // OPTIONS is a browser asking whether its page may call. HEAD is a GET whose body is not sent.
    if (!strcmp(r->method, "OPTIONS")) return true;
    const char *method = strcmp(r->method, "HEAD") ? r->method : "GET";
    if (strcmp(method, route->method)) return reject(c, 405, "%s takes %s", route->path, route->method);

    const char *key = c->server->options->api_key;
    if (!key || route->open || http_has_key(r, key)) return true;
    c->x.problem.code = "invalid_api_key";
    return reject(c, 401, "the API key is missing or wrong");
}

// ---- 5. A connection --------------------------------------------------------

// The head comes first, so that a request can be refused without taking in its body.
static bool read_request(Connection *c) {
    HttpRequest *r = &c->request;
    if (!http_read_head(r, &c->source)) return false;
    c->route = find_route(r->path);
    if (!check_access(c) || !http_check_body(r)) return false;

    if (http_expects_continue(r)) {
        text_put(&c->outgoing, "HTTP/1.1 100 Continue\r\n\r\n");
        send_outgoing(c, true);
    }
    return http_read_body(r, &c->source);
}

static void call_handler(Connection *c) {
    HttpRequest *r = &c->request;
    Exchange *x = &c->x;
    if (!strcmp(r->method, "OPTIONS")) return;  // the reply's headers are the whole answer

    x->path = c->route->path;
    if (!strcmp(r->method, "POST")) {
        Error error = {"the body must be a JSON object"};
        x->body = json_parse(text_slice(&r->body).data, r->body.length, &error);
        if (!cJSON_IsObject(x->body)) problem_set(&x->problem, 400, NULL, "%s", error.message);
    }
    text_free(&r->body);  // it may be large, and the reply may take minutes
    if (!x->problem.status) c->route->handler(x);
}

static void respond(void *connection) {
    // A connection stays open only after a whole request: otherwise the start of the next is unknown.
    Connection *c = connection;
    if (read_request(c)) {
        c->keep_open = http_keeps_alive(&c->request);
        call_handler(c);
    } else if (c->request.status) {
        problem_set(&c->x.problem, c->request.status, NULL, "%s", c->request.error.message);
    }

    if (c->x.abandoned) c->gone = true;
    if (!c->gone) send_reply(c);
}

// Answers one request. Returns whether the connection can take another.
static bool answer_request(Connection *c) {
    // The client has one time limit in which to begin, and another in which to finish.
    c->deadline = clock_seconds() + c->server->options->timeout;
    if (!wait_for_bytes(c, true)) return false;
    c->deadline = clock_seconds() + c->server->options->timeout;

    c->x = (Exchange){.service = c->server->service, .flush = flush_stream, .left = client_left};
    c->outgoing = (Text){0};
    c->route = NULL;
    c->head_sent = c->keep_open = c->origin_allowed = false;

    // An account owns all the memory that the request takes, on any thread: see lib/account.c.
    Account account;
    account_open(&account, engine_budget(c->x.service->engine));
    if (!attempt(&account, respond, c)) send_shortage(c, account.shortage);
    account_close(&account);
    return c->keep_open && !c->gone;
}

// Closing with bytes unread would reset the connection, and the client might never see why it was refused.
// So this ends the sending first, and throws away whatever comes for up to a second.
static void close_gently(Connection *c) {
    shutdown(c->socket, SHUT_WR);
    c->deadline = clock_seconds() + 1;
    do {
        c->source.unread.length = 0;
    } while (clock_seconds() < c->deadline && wait_for_bytes(c, true));
    close(c->socket);
}

// The whole life of a connection's thread.
static void *serve_connection(void *connection) {
    Connection *c = connection;
    Server *server = c->server;
    c->source = (HttpSource){.receive = receive, .count_body = count_body, .owner = c};
    while (answer_request(c)) continue;
    close_gently(c);
    free(c);

    pthread_mutex_lock(&server->lock);
    server->n_connections--;
    if (!server->n_connections) pthread_cond_signal(&server->emptied);
    pthread_mutex_unlock(&server->lock);
    return NULL;
}

// ---- 6. Listening -----------------------------------------------------------
// A server makes one socket, binds it to a port and listens. Each accept on that gives a new socket, which is
// one client's connection. Binding is a call of its own, so that a port in use is found before a model loads.

static bool bind_to(int listener, const struct addrinfo *address) {
    if (fcntl(listener, F_SETFD, FD_CLOEXEC)) return false;  // programs that we start do not inherit it
    if (fcntl(listener, F_SETFL, O_NONBLOCK)) return false;  // accept never waits
    // A port is otherwise kept from a new server for a minute after the last one ends.
    if (setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int))) return false;
    return bind(listener, address->ai_addr, address->ai_addrlen) == 0;
}

int server_bind(const ServerOptions *options, Error *error) {
    // Turn the host's name and the port into an address.
    const char *host = strcmp(options->host, "localhost") ? options->host : "127.0.0.1";
    char port[16];
    snprintf(port, sizeof port, "%d", options->port);
    struct addrinfo *address, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
    int failure = getaddrinfo(host, port, &hints, &address);
    if (failure) {
        error_set(error, "cannot find the host %s: %s", options->host, gai_strerror(failure));
        return -1;
    }

    int listener = socket(address->ai_family, SOCK_STREAM, 0);
    if (listener < 0 || !bind_to(listener, address)) {
        error_set(error, "cannot listen on %s port %d: %s%s", options->host, options->port, strerror(errno),
                  errno == EADDRINUSE ? ". Choose another with --port" : "");
        if (listener >= 0) close(listener);
        listener = -1;
    }
    freeaddrinfo(address);
    return listener;
}

// With no memory, thread or descriptor to spare for it, a client still gets an answer.
static void turn_away(int client) {
    static const char body[] =
        "{\"error\":{\"message\":\"the server has too many connections, or no memory for another\","
        "\"type\":\"server_error\",\"param\":null,\"code\":null}}";
    char reply[512];
    int length = snprintf(reply, sizeof reply,
                          "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
                          "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                          strlen(body), body);

    char request[16384];  // read for close_gently's reason, but given only 5 ms to come
    poll(&(struct pollfd){.fd = client, .events = POLLIN}, 1, 5);
    recv(client, request, sizeof request, MSG_DONTWAIT);
    send(client, reply, length, 0);
    close(client);
}

static void start_connection(Server *server, int client) {
    // Only poll waits, never a read or a write. A small write leaves at once: no token waits for the next.
    fcntl(client, F_SETFL, O_NONBLOCK);
    setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    Connection *c = malloc(sizeof *c);
    if (c) *c = (Connection){.server = server, .socket = client};

    // The thread is detached: nobody joins it, and it frees the connection itself.
    pthread_mutex_lock(&server->lock);
    bool has_room = c && server->n_connections < server->most_connections;
    bool started = has_room && thread_start(NULL, THREAD_STACK, serve_connection, c) == 0;
    if (started) server->n_connections++;
    pthread_mutex_unlock(&server->lock);

    if (!started) {
        turn_away(client);
        free(c);
    }
}

static void accept_until_stopped(Server *server, int listener) {
    int reserve = dup(listener);
    struct pollfd waits[] = {{.fd = listener, .events = POLLIN}, {.fd = stop_pipe[0], .events = POLLIN}};
    while (!waits[1].revents) {
        if (poll(waits, 2, -1) <= 0 || !waits[0].revents) continue;
        int client = accept(listener, NULL, NULL);
        if (client >= 0) {
            start_connection(server, client);
        } else if (errno == EMFILE || errno == ENFILE) {
            // There are no descriptors left. One was kept in reserve, to be able to say so.
            close(reserve);
            client = accept(listener, NULL, NULL);
            if (client >= 0) turn_away(client);
            reserve = dup(listener);
            if (reserve < 0) poll(NULL, 0, 100);  // a pause, rather than a busy loop
        }
    }
    close(reserve);
}

// The first signal lets the replies in progress finish. A second ends the process at once.
static void on_signal(int number) {
    (void)number;
    int saved = errno;
    end_at_next_signal();
    if (write(stop_pipe[1], "", 1) < 0) _exit(1);
    errno = saved;
}

// Each connection takes a file descriptor, and a process starts with a low limit on those.
static void prepare_process(int max_connections) {
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = MAX(files.rlim_cur, MIN(files.rlim_max, (rlim_t)max_connections + 64));
        setrlimit(RLIMIT_NOFILE, &files);
    }

    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGPIPE, SIG_IGN);  // or a write to a client that has left, or to a closed log, would end us
}

// Asks the socket where it is, since port 0 leaves the choice to the system.
static void announce(Server *server, int listener) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(listener, (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);

    server->is_local = starts_with(host, "127.") || !strcmp(host, "::1");
    bool is_ipv6 = strchr(host, ':');
    fprintf(stderr, "ponder: serving on http://%s%s%s:%s\n", is_ipv6 ? "[" : "", host, is_ipv6 ? "]" : "",
            port);
}

bool server_run(int listener, const ServerOptions *options, const Service *service, Error *error) {
    if (listen(listener, 4096) || pipe(stop_pipe))
        return fail(error, "cannot listen on %s port %d: %s", options->host, options->port, strerror(errno));
    prepare_process(options->max_connections);

    // Under `ulimit -v` all of each stack counts, and half of what is left is for the requests' budget.
    size_t most_stacks = address_space_left() / 8 * 3 / THREAD_STACK;
    Server server = {.options = options,
                     .service = service,
                     .most_connections = (int)MIN((size_t)options->max_connections, most_stacks),
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .emptied = PTHREAD_COND_INITIALIZER};
    announce(&server, listener);
    accept_until_stopped(&server, listener);

    // Take no more clients, and wait for the last connection's thread.
    close(listener);
    fputs("ponder: stopping once the replies in progress end. Signal again to stop now\n", stderr);
    pthread_mutex_lock(&server.lock);
    while (server.n_connections) pthread_cond_wait(&server.emptied, &server.lock);
    pthread_mutex_unlock(&server.lock);
    return true;
}
