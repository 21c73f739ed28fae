/* server.c: sockets, HTTP and routes.
 *
 * Each connection has a thread that reads a request, calls its handler and writes the reply, all with plain
 * blocking calls. So the code reads from top to bottom, and a slow client holds up only its own thread: the
 * model runs on another. Every wait has a time limit, and every size a bound.
 *
 *   1. Routes
 *   2. Reading     bytes -> a request
 *   3. Writing     a whole reply, or a stream
 *   4. Answering   who may ask, and which handler
 *   5. Listening   accept, until told to stop */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/api.h"

enum { MAX_HEAD = 64 << 10, MAX_BODY = 32 << 20, MAX_ALL_BODIES = 256 << 20, THREAD_STACK = 2 << 20 };

// ---- 1. Routes --------------------------------------------------------------

typedef struct {
    const char *method, *path;  // a path that ends in * is a prefix
    Handler *handler;
    ErrorWriter *write_error;  // NULL for OpenAI's
    bool open;                 // it needs no API key
} Route;

static const Route routes[] = {
    {"POST", "/v1/chat/completions", serve_chat_completion, NULL, false},
    {"POST", "/v1/completions", serve_completion, NULL, false},
    {"POST", "/v1/responses", serve_responses, write_responses_error, false},
    {"POST", "/v1/messages", serve_messages, write_anthropic_error, false},
    {"POST", "/v1/messages/count_tokens", serve_count_tokens, write_anthropic_error, false},
    {"GET", "/v1/models", serve_models, NULL, false},
    {"GET", "/v1/models/*", serve_models, NULL, false},
    {"POST", "/tokenize", serve_tokenize, NULL, false},
    {"POST", "/detokenize", serve_detokenize, NULL, false},
    {"GET", "/tokenizer_info", serve_tokenizer_info, NULL, false},
    {"GET", "/", serve_page, NULL, true},
    {"GET", "/health", serve_health, NULL, true},
    {"GET", "/version", serve_version, NULL, true},
    {"GET", "/metrics", serve_metrics, NULL, true},
};

static const Route *find_route(const char *path) {
    for (const Route *route = routes; route < routes + COUNT(routes); route++) {
        size_t n = strlen(route->path);
        if (route->path[n - 1] == '*' ? !strncmp(path, route->path, n - 1) : !strcmp(path, route->path))
            return route;
    }
    return NULL;
}

// ---- 2. Reading -------------------------------------------------------------

typedef struct {
    const ServerOptions *options;
    const Service *service;
    bool is_local;  // bound to a loopback address
    pthread_mutex_t lock;
    pthread_cond_t emptied;
    int n_connections;
    atomic_size_t body_bytes;  // of all the requests in progress
} Server;

static int stop_pipe[2] = {-1, -1};  // readable for ever, once a signal has come

enum {
    HOST,
    ORIGIN,
    AUTHORIZATION,
    API_KEY,
    LENGTH,
    TRANSFER,
    ENCODING,
    CONNECTION,
    EXPECT,
    ASKED_HEADERS,
    N_HEADERS
};
static const char *header_names[N_HEADERS] = {"host",
                                              "origin",
                                              "authorization",
                                              "x-api-key",
                                              "content-length",
                                              "transfer-encoding",
                                              "content-encoding",
                                              "connection",
                                              "expect",
                                              "access-control-request-headers"};

typedef struct {
    Exchange x;  // first, so that the callbacks get from it to the connection
    Server *server;
    int socket;
    char buffer[16384];
    size_t start, end;  // of what is in the buffer and not yet taken
    double deadline;

    Text line, request_line, headers[N_HEADERS], body;
    size_t head_left, body_counted;
    const char *method;
    bool is_http_1_1, keep_open, origin_allowed, head_sent;
    atomic_bool gone;
} Connection;

#define reject(c, status, ...) (problem_set(&(c)->x.problem, status, NULL, __VA_ARGS__), false)

static const char *header(const Connection *c, int which) { return text_slice(&c->headers[which]).data; }

// Waits for more bytes. Between two requests, the server's stopping ends the wait too.
static bool fill(Connection *c, bool idle) {
    while (c->start == c->end && !c->gone) {
        struct pollfd waits[] = {{c->socket, POLLIN, 0}, {idle ? stop_pipe[0] : -1, POLLIN, 0}};
        int ready = poll(waits, 2, (int)ceil(1000 * fmax(c->deadline - clock_seconds(), 0)));
        if (ready < 0 && errno == EINTR) continue;
        if (ready == 0 && !idle) return reject(c, 408, "the request did not arrive in time");
        ssize_t n = waits[0].revents ? recv(c->socket, c->buffer, sizeof c->buffer, 0) : 0;
        c->start = 0, c->end = MAX(n, 0), c->gone = n <= 0;
    }
    return !c->gone;
}

// Reads a line into c->line, without its ending. A bare LF ends one too.
static bool read_line(Connection *c) {
    text_truncate(&c->line, 0);
    for (const char *newline = NULL; !newline;) {
        if (!fill(c, false)) return false;
        const char *from = c->buffer + c->start;
        newline = memchr(from, '\n', c->end - c->start);
        size_t n = newline ? (size_t)(newline - from) + 1 : c->end - c->start;
        if (n > c->head_left) return reject(c, 431, "the headers are over %d bytes", MAX_HEAD);
        text_add(&c->line, from, n);
        c->start += n, c->head_left -= n;
    }
    bool has_return = c->line.length > 1 && c->line.data[c->line.length - 2] == '\r';
    text_truncate(&c->line, c->line.length - 1 - has_return);
    for (size_t i = 0; i < c->line.length; i++)
        if ((uint8_t)c->line.data[i] < ' ' && c->line.data[i] != '\t')
            return reject(c, 400, "this is not HTTP: a line holds a control character");
    return true;
}

static bool read_request_line(Connection *c) {
    do {
        if (!read_line(c)) return false;
    } while (!c->line.length);
    text_put(&c->request_line, c->line.data);
    char *rest, *method = strtok_r(c->request_line.data, " ", &rest), *path = strtok_r(NULL, " ", &rest);
    const char *version = strtok_r(NULL, "", &rest);
    if (!version || (strcmp(version, "HTTP/1.1") && strcmp(version, "HTTP/1.0")))
        return reject(c, 400, "the request must begin METHOD PATH HTTP/1.1");
    if (starts_with(path, "http://") && strchr(path + 7, '/')) path = strchr(path + 7, '/');
    size_t length = strcspn(path, "?#");
    path[length - (length > 1 && path[length - 1] == '/')] = 0;
    c->method = method, c->x.path = path, c->is_http_1_1 = version[7] == '1';
    return true;
}

// A repeated header is joined with commas. So two lengths, which a proxy might read otherwise, are no number.
static bool read_headers(Connection *c, bool keep) {
    while (read_line(c)) {
        if (!c->line.length) return true;
        size_t name = strcspn(c->line.data, ": \t");
        if (!name || c->line.data[name] != ':') return reject(c, 400, "a header must be NAME: VALUE");
        while (strchr(" \t", c->line.data[c->line.length - 1])) text_truncate(&c->line, c->line.length - 1);
        const char *value = c->line.data + name + 1;
        c->line.data[name] = 0;
        for (int i = 0; keep && i < N_HEADERS; i++)
            if (!strcasecmp(c->line.data, header_names[i]))
                text_printf(&c->headers[i], "%s%s", c->headers[i].length ? ", " : "",
                            value + strspn(value, " \t"));
    }
    return false;
}

static bool check_size(Connection *c, size_t more) {
    return more <= MAX_BODY - c->body.length || reject(c, 413, "the body is over %d MiB", MAX_BODY >> 20);
}

// A body may take long, so long as it keeps coming: each 10 kB earns it another second.
static bool read_body_bytes(Connection *c, size_t count) {
    for (size_t n; count; count -= n) {
        if (!fill(c, false)) return false;
        n = MIN(count, c->end - c->start);
        text_add(&c->body, c->buffer + c->start, n);
        c->start += n, c->body_counted += n;
        c->deadline = fmin(c->deadline + (double)n / 10000, clock_seconds() + c->server->options->timeout);
        if (atomic_fetch_add(&c->server->body_bytes, n) > MAX_ALL_BODIES && c->body.length > MAX_HEAD)
            return reject(c, 503, "too many large requests are in progress. Try again shortly");
    }
    return true;
}

static bool read_chunks(Connection *c) {
    for (c->head_left = MAX_HEAD; read_line(c); c->head_left = MAX_HEAD) {
        size_t digits = strspn(c->line.data, "0123456789abcdefABCDEF");
        size_t size = strtoull(c->line.data, NULL, 16);
        if (!digits || !strchr("; \t", c->line.data[digits]))
            return reject(c, 400, "a chunk must begin with its size");
        if (!size) return read_headers(c, false);
        if (!check_size(c, size) || !read_body_bytes(c, size) || !read_line(c)) return false;
        if (c->line.length) return reject(c, 400, "a chunk is longer than its size");
    }
    return false;
}

static bool send_all(Connection *c, Slice head, Slice body, Slice tail);

static bool read_body(Connection *c) {
    const char *length = header(c, LENGTH), *transfer = header(c, TRANSFER), *encoding = header(c, ENCODING);
    if (length[strspn(length, "0123456789")]) return reject(c, 400, "Content-Length must be one number");
    if (*transfer && (strcasecmp(transfer, "chunked") || *length))
        return reject(c, 400, "Transfer-Encoding must be chunked, with no Content-Length");
    if (*encoding && strcasecmp(encoding, "identity"))
        return reject(c, 415, "a compressed body is not supported");
    size_t size = strtoull(length, NULL, 10);
    if (!check_size(c, size)) return false;
    if (c->is_http_1_1 && !strcasecmp(header(c, EXPECT), "100-continue"))
        send_all(c, slice_of("HTTP/1.1 100 Continue\r\n\r\n"), (Slice){0}, (Slice){0});
    return *transfer ? read_chunks(c) : read_body_bytes(c, size);
}

// ---- 3. Writing -------------------------------------------------------------

// One system call, unless the client is behind. One that takes nothing for the time limit is dropped.
static bool send_all(Connection *c, Slice head, Slice body, Slice tail) {
    struct iovec parts[] = {
        {(void *)head.data, head.length}, {(void *)body.data, body.length}, {(void *)tail.data, tail.length}};
    for (size_t left = head.length + body.length + tail.length; left && !c->gone;) {
        ssize_t sent = sendmsg(c->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 3}, MSG_NOSIGNAL);
        c->gone = sent < 0 && errno != EINTR;
        for (struct iovec *part = parts; sent > 0; part++) {
            size_t n = MIN((size_t)sent, part->iov_len);
            if (n) *part = (struct iovec){(char *)part->iov_base + n, part->iov_len - n};
            sent -= (ssize_t)n, left -= n;
        }
    }
    return !c->gone;
}

static const char *status_text(int status) {
    switch (status) {
    case 200: return "OK";
    case 401: return "Unauthorized";
    case 403: return "Forbidden";
    case 404: return "Not Found";
    case 405: return "Method Not Allowed";
    case 408: return "Request Timeout";
    case 413: return "Content Too Large";
    case 415: return "Unsupported Media Type";
    case 431: return "Request Header Fields Too Large";
    case 500: return "Internal Server Error";
    case 503: return "Service Unavailable";
    default: return "Bad Request";
    }
}

static bool is_stopping(void) { return poll(&(struct pollfd){stop_pipe[0], POLLIN, 0}, 1, 0) > 0; }

// Leaves in c->line the head of a reply, all but its length and its last line.
static void begin_head(Connection *c, int status, const char *content_type) {
    Text *head = &c->line;
    c->keep_open &= !is_stopping();
    text_truncate(head, 0);
    text_printf(head, "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nConnection: %s\r\n", status, status_text(status),
                content_type, c->keep_open ? "keep-alive" : "close");
    text_put(head, "Cache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\nX-Frame-Options: DENY\r\n");
    if (status == 401) text_put(head, "WWW-Authenticate: Bearer\r\n");
    if (status == 405) text_printf(head, "Allow: %s\r\n", find_route(c->x.path)->method);
    if (status == 503) text_put(head, "Retry-After: 1\r\n");
    if (c->origin_allowed)
        text_printf(
            head,
            "Access-Control-Allow-Origin: %s\r\nVary: Origin\r\nAccess-Control-Allow-Methods: GET, POST\r\n"
            "Access-Control-Allow-Headers: %s\r\n",
            header(c, ORIGIN), header(c, ASKED_HEADERS));
    c->head_sent = true;
}

// Sends x.out as one chunk of an event stream. HTTP/1.0 has no chunks: there the stream ends by closing.
static bool send_chunk(Connection *c, bool last) {
    Text *out = &c->x.out;
    text_truncate(&c->line, 0);
    if (!c->head_sent) {
        c->keep_open &= c->is_http_1_1;
        begin_head(c, 200, "text/event-stream; charset=utf-8");
        text_printf(&c->line, "X-Accel-Buffering: no\r\n%s\r\n",
                    c->is_http_1_1 ? "Transfer-Encoding: chunked\r\n" : "");
    }
    for (int shift = 28; c->is_http_1_1 && out->length && shift >= 0; shift -= 4)
        if (out->length >> shift) text_put_char(&c->line, "0123456789abcdef"[out->length >> shift & 15]);
    if (c->is_http_1_1 && out->length) text_put(&c->line, "\r\n"), text_put(out, "\r\n");
    bool ok = send_all(c, text_slice(&c->line), text_slice(out),
                       slice_of(last && c->is_http_1_1 ? "0\r\n\r\n" : ""));
    text_truncate(out, 0);
    return ok;
}

static bool flush_stream(Exchange *x) { return send_chunk((Connection *)x, false); }

static bool client_left(void *exchange) {
    char byte;
    Connection *c = exchange;
    ssize_t n = recv(c->socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return c->gone || n == 0 || (n < 0 && errno != EAGAIN && errno != EINTR);
}

static void log_problem(const Connection *c) {
    Text message = {0};
    json_quote(&message, slice_of(c->x.problem.error.message));
    for (size_t i = 0; i < message.length; i++)
        if ((uint8_t)message.data[i] > '~') message.data[i] = '?';  // it may quote the client
    fprintf(stderr, "ponder: %d %s\n", c->x.problem.status, message.data);
    text_free(&message);
}

static void send_reply(Connection *c, const Route *route) {
    Exchange *x = &c->x;
    int status = x->problem.status ? x->problem.status : 200;
    if (status != 200) {
        if (!c->head_sent) text_truncate(&x->out, 0), x->content_type = NULL, x->streaming = false;
        ErrorWriter *write_error = route && route->write_error ? route->write_error : write_openai_error;
        write_error(&x->out, &x->problem, c->head_sent);
        if (x->service->log_level) log_problem(c);
    }
    if (x->streaming) {
        send_chunk(c, true);
        return;
    }
    begin_head(c, status, x->content_type ? x->content_type : "application/json");
    text_printf(&c->line, "Content-Length: %zu\r\n\r\n", x->out.length);
    send_all(c, text_slice(&c->line), strcmp(c->method, "HEAD") ? text_slice(&x->out) : (Slice){0},
             (Slice){0});
}

// ---- 4. Answering -----------------------------------------------------------

static bool names_this_machine(const char *host) {
    size_t name = strcspn(host, ":");
    return host[0] == '[' || strspn(host, "0123456789.") == name ||
           (name == 9 && starts_with(host, "localhost"));
}

// Any web page can make a browser send a request to localhost, but the browser then names that page's origin.
// A page can also point its own name at 127.0.0.1 and so seem to be ours; hence the test of the name.
static bool check_origin(Connection *c) {
    const ServerOptions *options = c->server->options;
    const char *origin = header(c, ORIGIN), *host = strstr(origin, "://");
    if (!*origin) return true;
    const cJSON *allowed;
    cJSON_ArrayForEach (allowed, options->origins)
        c->origin_allowed |= cJSON_IsString(allowed) &&
                             (!strcmp(allowed->valuestring, "*") || !strcmp(allowed->valuestring, origin));
    bool our_page = host && !strcasecmp(host + 3, header(c, HOST)) &&
                    (!c->server->is_local || options->api_key || names_this_machine(host + 3));
    if (c->origin_allowed || our_page) return true;
    return reject(c, 403, "web pages of the origin %.100s may not call this server. See --allowed-origins",
                  origin);
}

// Takes as long for a near miss as for a far one.
static bool is_key(const char *given, const char *key) {
    size_t length = strlen(given), difference = length ^ strlen(key);
    for (size_t i = 0; key[i]; i++) difference |= (uint8_t)(key[i] ^ given[MIN(i, length)]);
    return !difference;
}

static bool check_access(Connection *c, const Route *route) {
    const char *key = c->server->options->api_key, *bearer = header(c, AUTHORIZATION);
    bearer = strncasecmp(bearer, "Bearer ", 7) ? "" : bearer + 7;
    if (!check_origin(c)) return false;
    if (!route) return reject(c, 404, "there is no route %.100s", c->x.path);
    if (!strcmp(c->method, "OPTIONS")) return true;
    const char *method = strcmp(c->method, "HEAD") ? c->method : "GET";
    if (strcmp(method, route->method)) return reject(c, 405, "%s takes %s", route->path, route->method);
    if (!key || route->open || is_key(bearer, key) || is_key(header(c, API_KEY), key)) return true;
    c->x.problem.code = "invalid_api_key";
    return reject(c, 401, "the API key is missing or wrong");
}

static void call_handler(Connection *c, const Route *route) {
    Exchange *x = &c->x;
    Error error = {"the body must be a JSON object"};
    if (!strcmp(c->method, "OPTIONS")) return;
    if (!strcmp(c->method, "POST") &&
        !cJSON_IsObject(x->body = json_parse(text_slice(&c->body).data, c->body.length, &error)))
        problem_set(&x->problem, 400, NULL, "%s", error.message);
    text_free(&c->body);
    if (!x->problem.status) route->handler(x);
}

static void forget_request(Connection *c) {
    cJSON_Delete(c->x.body);
    c->server->body_bytes -= c->body_counted;
    Text *texts[] = {&c->x.out, &c->line, &c->request_line, &c->body};
    for (size_t i = 0; i < COUNT(texts); i++) text_free(texts[i]);
    for (int i = 0; i < N_HEADERS; i++) text_free(&c->headers[i]);
}

// Answers one request. Returns whether the connection can take another.
static bool exchange(Connection *c) {
    c->x = (Exchange){.service = c->server->service, .path = "", .flush = flush_stream, .left = client_left};
    c->method = "", c->head_left = MAX_HEAD, c->body_counted = 0;
    c->keep_open = c->origin_allowed = c->head_sent = false;
    c->deadline = clock_seconds() + c->server->options->timeout;
    if (!fill(c, true)) return false;
    c->deadline = clock_seconds() + c->server->options->timeout;

    const Route *route = NULL;
    if (read_request_line(c) && read_headers(c, true) && check_access(c, route = find_route(c->x.path)) &&
        read_body(c)) {
        const char *wish = header(c, CONNECTION);
        c->keep_open = c->is_http_1_1 ? !strcasestr(wish, "close") : strcasestr(wish, "keep-alive") != NULL;
        call_handler(c, route);
    }
    if (c->x.abandoned) c->gone = true;
    if (!c->gone) send_reply(c, route);
    forget_request(c);
    return c->keep_open && !c->gone;
}

// Closing with bytes unread would reset the connection, and the client might never see why it was refused.
static void close_gently(Connection *c) {
    shutdown(c->socket, SHUT_WR);
    c->deadline = clock_seconds() + 1;
    do c->start = c->end;
    while (clock_seconds() < c->deadline && fill(c, true));
    close(c->socket);
}

static void count_connection(Server *server, int change) {
    pthread_mutex_lock(&server->lock);
    if (!(server->n_connections += change)) pthread_cond_signal(&server->emptied);
    pthread_mutex_unlock(&server->lock);
}

static void *converse(void *connection) {
    Connection *c = connection;
    Server *server = c->server;
    while (exchange(c)) continue;
    close_gently(c);
    free(c);
    count_connection(server, -1);
    return NULL;
}

// ---- 5. Listening -----------------------------------------------------------

int server_bind(const ServerOptions *options, Error *error) {
    struct addrinfo *addresses, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE};
    char port[16];
    snprintf(port, sizeof port, "%d", options->port);
    int failure = getaddrinfo(strcmp(options->host, "localhost") ? options->host : "127.0.0.1", port, &hints,
                              &addresses);
    if (failure)
        return error_set(error, "cannot find the host %s: %s", options->host, gai_strerror(failure)), -1;
    int listener = socket(addresses->ai_family, SOCK_STREAM, 0);
    if (listener < 0 || fcntl(listener, F_SETFD, FD_CLOEXEC) || fcntl(listener, F_SETFL, O_NONBLOCK) ||
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(listener, addresses->ai_addr, addresses->ai_addrlen)) {
        error_set(error, "cannot listen on %s port %d: %s%s", options->host, options->port, strerror(errno),
                  errno == EADDRINUSE ? ". Choose another with --port" : "");
        if (listener >= 0) close(listener);
        listener = -1;
    }
    freeaddrinfo(addresses);
    return listener;
}

// With no thread or descriptor to spare for it, a client still gets an answer.
static void turn_away(int client) {
    static const char reply[] =
        "HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\nContent-Type: application/json\r\n\r\n"
        "{\"error\":{\"message\":\"the server has too many connections\",\"type\":\"server_error\",\"param\":null,\"code\":null}}";
    char request[16384];
    poll(&(struct pollfd){client, POLLIN, 0}, 1, 5);
    recv(client, request, sizeof request, MSG_DONTWAIT);
    send(client, reply, sizeof reply - 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    close(client);
}

static void welcome(Server *server, int client) {
    double timeout = server->options->timeout;
    struct timeval patience = {(time_t)timeout, (suseconds_t)(fmod(timeout, 1) * 1e6)};
    fcntl(client, F_SETFL, 0);
    setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));  // no token waits for the next
    Connection *c = allocate(1, sizeof *c);
    c->server = server, c->socket = client;
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, THREAD_STACK);
    pthread_mutex_lock(&server->lock);
    bool started = server->n_connections < server->options->max_connections &&
                   !pthread_create(&thread, &attributes, converse, c);
    server->n_connections += started;
    pthread_mutex_unlock(&server->lock);
    pthread_attr_destroy(&attributes);
    if (!started) turn_away(client), free(c);
}

// One descriptor is kept in reserve, to be able to say so when there are no others.
static void accept_until_stopped(Server *server, int listener) {
    int reserve = dup(listener);
    for (struct pollfd waits[] = {{listener, POLLIN, 0}, {stop_pipe[0], POLLIN, 0}}; !waits[1].revents;) {
        if (poll(waits, 2, -1) <= 0 || !waits[0].revents) continue;
        int client = accept(listener, NULL, NULL);
        if (client >= 0) welcome(server, client);
        if (client >= 0 || (errno != EMFILE && errno != ENFILE)) continue;
        close(reserve);
        if ((client = accept(listener, NULL, NULL)) >= 0) turn_away(client);
        if ((reserve = dup(listener)) < 0) poll(NULL, 0, 100);
    }
    close(reserve);
}

// The first signal lets the replies in progress finish. A second ends the process at once.
static void on_signal(int number) {
    (void)number;
    int saved = errno;
    signal(SIGINT, SIG_DFL), signal(SIGTERM, SIG_DFL);
    if (write(stop_pipe[1], "", 1) < 0) _exit(1);
    errno = saved;
}

static void announce(Server *server, int listener) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "";
    getsockname(listener, (struct sockaddr *)&address, &size);
    getnameinfo((struct sockaddr *)&address, size, host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    server->is_local = starts_with(host, "127.") || !strcmp(host, "::1");
    fprintf(stderr,
            strchr(host, ':') ? "ponder: serving on http://[%s]:%s\n" : "ponder: serving on http://%s:%s\n",
            host, port);
}

bool server_run(int listener, const ServerOptions *options, const Service *service, Error *error) {
    if (listen(listener, 4096) || pipe(stop_pipe))
        return fail(error, "cannot listen on %s port %d: %s", options->host, options->port, strerror(errno));
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files)) {
        files.rlim_cur = MAX(files.rlim_cur, MIN(files.rlim_max, (rlim_t)options->max_connections + 64));
        setrlimit(RLIMIT_NOFILE, &files);
    }
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL), sigaction(SIGTERM, &action, NULL);
    signal(SIGPIPE, SIG_IGN);  // a closed log must not end the server

    Server server = {.options = options,
                     .service = service,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .emptied = PTHREAD_COND_INITIALIZER};
    announce(&server, listener);
    accept_until_stopped(&server, listener);
    close(listener);
    fputs("ponder: stopping once the replies in progress end. Signal again to stop now\n", stderr);
    pthread_mutex_lock(&server.lock);
    while (server.n_connections) pthread_cond_wait(&server.emptied, &server.lock);
    pthread_mutex_unlock(&server.lock);
    return true;
}
