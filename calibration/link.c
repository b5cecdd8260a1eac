/* A ping-pong and a stream between two nodes, over plain TCP.
 *
 * Every message is a length and that many bytes. The peer answers one of no length with the number
 * of bytes that it has had, which is both the pong and the check of the stream. */
#include "suite.h"

#include <inttypes.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spawn.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_MS 100

static char block[MIB];

static void put(int link, const void *data, size_t size)
{
    for (const char *next = data; size > 0;) {
        ssize_t count = send(link, next, size, MSG_NOSIGNAL);
        require(count > 0, "send to the other node");
        next += count;
        size -= (size_t)count;
    }
}

/* Returns false if the other end has closed. */
static bool get(int link, void *data, size_t size)
{
    for (char *next = data; size > 0;) {
        ssize_t count = recv(link, next, size, MSG_WAITALL);
        require(count >= 0, "receive from the other node");
        if (count == 0)
            return false;
        next += count;
        size -= (size_t)count;
    }
    return true;
}

/* A socket that `action`, which is bind or connect, has been called on. */
static int open_socket(const char *host, const char *port, typeof(bind) action, const char *what)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST}, *found;
    if (getaddrinfo(host, port, &hints, &found) != 0)
        die("'%s' with port '%s' is not a numeric address", host, port);
    int link = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    require(link >= 0, "make a socket");
    /* MPI sets this too, and an accepted socket inherits it. */
    require(setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "set TCP_NODELAY");
    if (action(link, found->ai_addr, found->ai_addrlen) != 0)
        die("cannot %s %s: %m; the nodes must reach each other's TCP ports", what, host);
    freeaddrinfo(found);
    return link;
}

static void ping(int link, uint64_t sent)
{
    uint64_t word = 0;
    put(link, &word, sizeof word);
    if (!get(link, &word, sizeof word) || word != sent)
        die("the other node did not confirm %" PRIu64 " bytes", sent);
}

static void measure_link(int link, double seconds, uint64_t *sent)
{
    double started = now(), trips = 0;
    do {
        ping(link, *sent);
        trips++;
    } while (now() - started < seconds);
    double round_trip_s = (now() - started) / trips;

    uint64_t before = *sent, length = sizeof block - sizeof length;
    memcpy(block, &length, sizeof length);
    started = now();
    do {
        put(link, block, sizeof block);
        *sent += length;
    } while (now() - started < seconds);
    ping(link, *sent);
    double gbit = (double)(*sent - before) * 8e-9 / (now() - started);
    printf("teesched-suite round-trip %.9f gbit %.9f\n", round_trip_s, gbit);
}

/* Waits for the connection that opens with `token`. */
static int accept_peer(int listener, pid_t command, const char *token)
{
    while (waitpid(command, NULL, WNOHANG) == 0) {
        if (poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, POLL_MS) <= 0)
            continue;
        int link = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        require(link >= 0, "accept a connection");
        if (get(link, block, strlen(token)) && memcmp(block, token, strlen(token)) == 0)
            return link;
        close(link);
    }
    die("the command ended before its peer had connected");
}

int tool_link(int argc, char **argv)
{
    if (argc < 4)
        die("link needs ADDRESS SECONDS REPEATS COMMAND...");
    double seconds = number("SECONDS", argv[1], 1e-3, 1e6);
    int repeats = (int)number("REPEATS", argv[2], 1, 1000);
    int listener = open_socket(argv[0], "0", bind, "listen on");
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char port[NI_MAXSERV], token[17];
    uint64_t secret, sent = 0;
    require(listen(listener, 1) == 0, "listen");
    require(getsockname(listener, (struct sockaddr *)&address, &size) == 0 &&
                getnameinfo((struct sockaddr *)&address, size, NULL, 0, port, sizeof port,
                            NI_NUMERICSERV) == 0,
            "find the port");
    require(getrandom(&secret, sizeof secret, 0) == sizeof secret, "get random bytes");
    snprintf(token, sizeof token, "%016" PRIx64, secret);

    size_t given = (size_t)argc - 3;
    char *added[] = {"link-peer", argv[0], port, token, NULL};
    char **words = allocate(given + sizeof added / sizeof *added, sizeof *words);
    memcpy(words, argv + 3, given * sizeof *words);
    memcpy(words + given, added, sizeof added);
    pid_t command;
    int error = posix_spawnp(&command, words[0], NULL, NULL, words, environ), status;
    if (error)
        die("cannot run %s: %s", words[0], strerror(error));
    free(words);

    int link = accept_peer(listener, command, token);
    for (int turn = 0; turn < repeats; turn++)
        measure_link(link, seconds, &sent);
    close(link);
    require(waitpid(command, &status, 0) == command, "wait for the command");
    return status == 0 ? 0 : 2;
}

int tool_link_peer(int argc, char **argv)
{
    if (argc != 3)
        die("link-peer needs ADDRESS PORT TOKEN, which `teesched-suite link` gives it");
    int link = open_socket(argv[0], argv[1], connect, "connect to");
    put(link, argv[2], strlen(argv[2]));
    for (uint64_t length, received = 0; get(link, &length, sizeof length); received += length) {
        if (length == 0)
            put(link, &received, sizeof received);
        else if (length > sizeof block || !get(link, block, length))
            die("a message of %" PRIu64 " bytes did not arrive whole", length);
    }
    return 0;
}
