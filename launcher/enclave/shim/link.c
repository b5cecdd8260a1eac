/* The connection to the twin. ../src/wire.rs has the messages. */
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/socket.h>

#include "shim.h"

/* How long the twin may keep the lock that other threads need, and a signal waiting. */
enum { PATIENCE_AMONG_THREADS_MS = 1, PATIENCE_MS = 100 };

struct Reply reply;

/* Holds a request until it is sent, and then the start of its reply. Each fork copies it. */
static char buffer[32768];
static size_t used, taken;

/* Only a twin that was killed leaves its process, which then ends the same way. */
static _Noreturn void lost_twin(void)
{
    GRAMINE(SYS_kill, GRAMINE(SYS_getpid), SIGKILL);
    for (;;)
        GRAMINE(SYS_exit_group, 128 + SIGKILL);
}

static void send_all(long fd, const char *bytes, size_t size)
{
    while (size) {
        long count = GRAMINE(SYS_sendto, fd, bytes, size, MSG_NOSIGNAL);
        if (count == -EINTR)
            continue;
        if (count <= 0)
            lost_twin();
        bytes += count;
        size -= count;
    }
}

static size_t receive(void *bytes, size_t size)
{
    long count = -EINTR;
    while (count == -EINTR)
        count = GRAMINE(SYS_read, LINK_FD, bytes, size);
    if (count <= 0)
        lost_twin();
    return count;
}

long connect_twin(const struct Invitation *invitation, int slot)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    address.sin_port = __builtin_bswap16(invitation->port);
    address.sin_addr.s_addr = __builtin_bswap32(INADDR_LOOPBACK);
    const int on = 1;
    long result = move_to_slot(GRAMINE(SYS_socket, AF_INET, SOCK_STREAM), slot);
    if (!failed(result))
        result = GRAMINE(SYS_connect, slot, &address, sizeof address);
    if (!failed(result))
        result = GRAMINE(SYS_setsockopt, slot, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (!failed(result))
        send_all(slot, (const char *)invitation->secret, sizeof invitation->secret);
    return result;
}

/* With its NUL. */
size_t text_size(const char *text)
{
    size_t length = 0;
    while (text && text[length])
        length++;
    return text ? length + 1 : 0;
}

void begin_request(long call, const long args[6], const uint64_t lengths[6])
{
    struct Request request = {
        call, has_threads ? PATIENCE_AMONG_THREADS_MS : PATIENCE_MS, {0}, {0}};
    memcpy(request.args, args, sizeof request.args);
    if (lengths)
        memcpy(request.lengths, lengths, sizeof request.lengths);
    used = 0;
    put(&request, sizeof request);
}

void put(const void *bytes, size_t size)
{
    if (size > sizeof buffer - used) {
        send_all(LINK_FD, buffer, used);
        used = 0;
    }
    if (size > sizeof buffer) {
        send_all(LINK_FD, bytes, size);
        return;
    }
    memcpy(buffer + used, bytes, size);
    used += size;
}

/* The caller must then take() all of the output. */
long await_reply(void)
{
    send_all(LINK_FD, buffer, used);
    used = taken = 0;
    take(&reply, sizeof reply);
    return reply.answer == ANSWER_AGAIN && reply.result < 0 ? AGAIN : reply.result;
}

void take(void *bytes, size_t size)
{
    for (char *to = bytes; size;) {
        size_t count = smaller(size, used - taken);
        if (count) {
            memcpy(to, buffer + taken, count);
            taken += count;
        } else if (size >= sizeof buffer) {
            count = receive(to, size);
        } else {
            used = receive(buffer, sizeof buffer);
            taken = 0;
        }
        to += count;
        size -= count;
    }
}

/* The output, which is a path. It lasts until the next call. */
const char *take_path(void)
{
    static char path[PATH_MAX + 1];
    for (size_t left = reply.length; left; left -= smaller(left, PATH_MAX))
        take(path, smaller(left, PATH_MAX));
    return path;
}

/* Each argument that has a length points to its input. `lengths` may be NULL. */
long ask(long call, const long args[6], const uint64_t lengths[6])
{
    begin_request(call, args, lengths);
    for (int index = 0; lengths && index < 6; index++)
        put(pointer(args[index]), lengths[index]);
    return await_reply();
}

/* The second argument is the path. */
long ask_with_path(enum Op op, const long args[6])
{
    const char *path = pointer(args[1]);
    return path ? ask(op, args, (const uint64_t[6]){0, text_size(path)}) : -EFAULT;
}

void stop(enum Lack lack)
{
    ASK(OP_STOP, lack);
    lost_twin();
}
