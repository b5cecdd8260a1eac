/* Reading and writing the twin's descriptors. */
#include <limits.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "shim.h"

/* The twin holds a whole write in memory. Only an append must be sent whole, to stay whole. */
enum { LARGE_WRITE = 1 << 20, PIPE_CAPACITY = 1 << 16, LARGEST_TRANSFER = 0x7ffff000 };

struct Transfer {
    long fd;
    const struct iovec *parts;
    size_t count;
    long offset; /* -1 for the file's own position */
    size_t total;
};

/* Applies `move` to `size` bytes of the program's buffers, starting `skip` bytes in. */
static long each_part(const struct Transfer *t, size_t skip, size_t size,
                      long (*move)(char *bytes, size_t size))
{
    for (const struct iovec *part = t->parts; size && part < t->parts + t->count; part++) {
        size_t skipped = smaller(skip, part->iov_len);
        size_t count = smaller(size, part->iov_len - skipped);
        long result = move((char *)part->iov_base + skipped, count);
        if (failed(result))
            return result;
        skip -= skipped;
        size -= count;
    }
    return 0;
}

static long to_twin(char *bytes, size_t size)
{
    put(bytes, size);
    return 0;
}

static long from_twin(char *bytes, size_t size)
{
    take(bytes, size);
    return 0;
}

static long claimed_offset;

static long from_gramine(char *bytes, size_t size)
{
    long count = size ? GRAMINE(SYS_pread64, MAPPED_FD, bytes, size, claimed_offset) : 0;
    claimed_offset += (long)size;
    return failed(count) || (size_t)count == size ? count : -EIO;
}

static long offset_after(const struct Transfer *t, size_t done)
{
    return t->offset < 0 ? -1 : t->offset + (long)done;
}

static long read_parts(const struct Transfer *t)
{
    size_t done = 0;
    do {
        long count = ASK(OP_READ, t->fd, (long)(t->total - done), offset_after(t, done));
        if (count < 0)
            return done ? (long)done : count;
        if (reply.answer == ANSWER_CLAIMED) {
            claimed_offset = reply.detail;
            long result = expose(t->fd, false);
            result = failed(result) ? result : each_part(t, 0, count, from_gramine);
            return failed(result) ? result : count;
        }
        each_part(t, done, count, from_twin);
        done += count;
    } while (reply.answer == ANSWER_MORE && done < t->total);
    return (long)done;
}

static size_t piece_size(const struct Transfer *t, const struct Call *call)
{
    if (call->tries)
        return PIPE_CAPACITY;
    const struct Call get_flags = {.number = SYS_fcntl, .args = {t->fd, F_GETFL}};
    return t->total <= LARGE_WRITE || forward(&get_flags, 0) & O_APPEND ? t->total : LARGE_WRITE;
}

static long write_parts(const struct Transfer *t, struct Call *call, bool may_signal)
{
    size_t piece = piece_size(t, call);
    for (;;) {
        const uint64_t lengths[6] = {0, smaller(piece, t->total - call->done)};
        begin_request(OP_WRITE, (const long[6]){t->fd, 0, offset_after(t, call->done)}, lengths);
        each_part(t, call->done, lengths[1], to_twin);
        long count = await_reply();
        if (may_signal && (count == -EPIPE || (count == -EFBIG && !call->done)))
            raise_signal(count == -EPIPE ? SIGPIPE : SIGXFSZ);
        if (count < 0)
            return call->done && count != AGAIN ? call->done : count;
        call->done += count;
        if (reply.answer == ANSWER_AGAIN)
            return AGAIN;
        if ((size_t)count < lengths[1] || (size_t)call->done == t->total)
            return call->done;
    }
}

long transfer(struct Call *call)
{
    const long number = call->number, *a = call->args;
    long result = transfer_leased(call);
    if (result != PASS)
        return result;
    const struct iovec single = {pointer(a[1]), a[2]};
    struct Transfer t = {(int)a[0], &single, 1, -1, 0};
    long socket_flags = number == SYS_sendto || number == SYS_recvfrom ? a[3] : 0;
    if (number == SYS_readv || number == SYS_writev || number == SYS_preadv ||
        number == SYS_pwritev) {
        t.parts = pointer(a[1]);
        t.count = a[2];
    } else if (number == SYS_sendmsg || number == SYS_recvmsg) {
        struct msghdr *message = pointer(a[1]);
        t.parts = message->msg_iov;
        t.count = message->msg_iovlen;
        socket_flags = a[2];
        /* nscd then answers over the socket, instead of handing over its cache. */
        if (number == SYS_recvmsg)
            message->msg_controllen = message->msg_flags = 0;
    }
    if (socket_flags & (MSG_PEEK | MSG_OOB))
        return -EOPNOTSUPP;
    if (number == SYS_pread64 || number == SYS_pwrite64 || number == SYS_preadv ||
        number == SYS_pwritev) {
        t.offset = a[3];
        if (t.offset < 0)
            return -EINVAL;
    }
    if (t.count > IOV_MAX)
        return -EINVAL;
    for (size_t index = 0; index < t.count; index++) {
        if (t.parts[index].iov_len && !t.parts[index].iov_base)
            return -EFAULT;
        t.total += smaller(t.parts[index].iov_len, LARGEST_TRANSFER - t.total);
    }
    bool is_read = number == SYS_read || number == SYS_pread64 || number == SYS_readv ||
                   number == SYS_preadv || number == SYS_recvfrom || number == SYS_recvmsg;
    return is_read ? read_parts(&t) : write_parts(&t, call, !(socket_flags & MSG_NOSIGNAL));
}
