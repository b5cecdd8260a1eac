/* Descriptors. Gramine gives out the numbers and keeps each one's close-on-exec flag. Behind the
 * number of a file on the node it has only a blank, and the twin has the file. */
#include <asm/ioctls.h>
#include <asm/termbits.h>
#include <linux/close_range.h>

#include "shim.h"

enum { WORD_BITS = 64, WINDOW_SIZE_BYTES = 8 };

static uint64_t twins[MAX_DESCRIPTORS / WORD_BITS];

bool is_twins(long fd)
{
    unsigned number = fd;
    return number < MAX_DESCRIPTORS && twins[number / WORD_BITS] >> number % WORD_BITS & 1;
}

bool is_reserved(long fd)
{
    return (unsigned)fd - FIRST_RESERVED < RESERVED_COUNT;
}

void set_twins(long fd, bool value)
{
    uint64_t bit = 1UL << fd % WORD_BITS, *word = &twins[fd / WORD_BITS];
    *word = value ? *word | bit : *word & ~bit;
    forget_exposed(fd);
    forget_lease(fd);
    forget_pipe(fd);
}

/* Changes what Gramine has behind one of the program's numbers. */
long put_at(long fd, long handle)
{
    return GRAMINE(SYS_dup3, handle, fd, GRAMINE(SYS_fcntl, fd, F_GETFD) ? O_CLOEXEC : 0);
}

/* Takes the result of a call that makes a descriptor. */
long move_to_slot(long fd, int slot)
{
    if (failed(fd))
        return fd;
    long result = GRAMINE(SYS_dup2, fd, slot);
    GRAMINE(SYS_close, fd);
    return result;
}

long open_file(struct Call *call, long folder, const char *path, long flags, long mode)
{
    if (path && *path != '/' && folder != AT_FDCWD && !is_twins(folder))
        return is_reserved(folder) ? -EBADF : PASS;
    long copy = flags & O_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD;
    long fd = call->opening >= 0 ? call->opening : GRAMINE(SYS_fcntl, BLANK_FD, copy, 0);
    if (failed(fd))
        return fd;
    long result = ask_with_path(OP_OPEN, (const long[6]){folder, (long)path, flags, mode, fd});
    if (!result && reply.answer == ANSWER_STAT)
        result = open_stat(fd);
    call->opening = result == AGAIN ? fd : -1;
    set_twins(fd, result == AGAIN || (result >= 0 && reply.answer == ANSWER_DONE));
    if (is_twins(fd))
        return result;
    GRAMINE(SYS_close, fd);
    if (result < 0)
        return result;
    const char *inside = take_path();
    if (reply.answer == ANSWER_INSIDE)
        return GRAMINE(SYS_open, inside, flags, mode);
    result = is_reserved(reply.detail) ? -EBADF : GRAMINE(SYS_fcntl, reply.detail, copy, 0);
    if (!failed(result))
        copy_pipe(reply.detail, result);
    return result == -EBADF ? -ENOENT : result;
}

/* A network file system may report only now that it could not store what was written. */
long close_file(long fd)
{
    if (!is_twins(fd))
        return -EBADF;
    set_twins(fd, false);
    long result = ASK(OP_CLOSE, fd);
    GRAMINE(SYS_close, fd);
    return result == AGAIN ? -EINTR : result;
}

long close_files(unsigned first, unsigned last, long flags)
{
    const unsigned after = FIRST_RESERVED + RESERVED_COUNT;
    if (first > last || flags & ~CLOSE_RANGE_CLOEXEC)
        return -EINVAL;
    for (unsigned fd = first; !flags && fd <= last && fd < MAX_DESCRIPTORS; fd++) {
        close_file(fd);
        forget_pipe(fd);
    }
    long result = 0;
    if (first < FIRST_RESERVED)
        result = GRAMINE(SYS_close_range, first, smaller(last, FIRST_RESERVED - 1), flags);
    if (!result && last >= after)
        result = GRAMINE(SYS_close_range, first > after ? first : after, last, flags);
    return result;
}

/* `new` is the number that the program chose, or -1. */
long duplicate(struct Call *call, long new)
{
    long old = (int)call->args[0];
    if (is_reserved(old) || is_reserved(new))
        return -EBADF;
    end_lease(old);
    long fd = pass_on(call);
    if (failed(fd) || fd == old)
        return fd;
    if (is_twins(old)) {
        long result = ASK(OP_DUPLICATE, old, fd);
        if (failed(result)) {
            GRAMINE(SYS_close, fd);
            return result;
        }
    } else if (is_twins(fd)) {
        ASK(OP_CLOSE, fd);
    }
    set_twins(fd, is_twins(old));
    copy_pipe(old, fd);
    return fd;
}

long control_file(struct Call *call)
{
    const long fd = (int)call->args[0], command = (int)call->args[1];
    if (is_reserved(fd))
        return -EBADF;
    if (command == F_DUPFD || command == F_DUPFD_CLOEXEC)
        return duplicate(call, -1);
    /* Linux takes the other flags on a pipe too, to no effect. */
    if (command == F_SETFL && pipe_number(fd))
        return GRAMINE(SYS_fcntl, fd, F_SETFL, call->args[2] & O_NONBLOCK);
    if (!is_twins(fd) || command == F_GETFD || command == F_SETFD)
        return PASS;
    switch (command) {
    case F_SETFL:
        end_lease(fd);
        return forward(&(const struct Call){.number = SYS_fcntl,
                                            .args = {fd, F_SETFL, call->args[2] & ~O_DIRECT}},
                       0);
    case F_GETFL:
    case F_GETPIPE_SZ:
    case F_SETPIPE_SZ:
        return forward(call, 0);
    case F_GETLK:
    case F_SETLK:
    case F_SETLKW:
    case F_OFD_GETLK:
    case F_OFD_SETLK:
    case F_OFD_SETLKW:
        if (call->args[2] && ((const struct flock *)pointer(call->args[2]))->l_whence == SEEK_CUR)
            tell_position(fd);
        return forward(call, sizeof(struct flock));
    default:
        return -EINVAL;
    }
}

long control_device(struct Call *call)
{
    if (!is_twins(call->args[0]))
        return -EBADF;
    switch ((unsigned)call->args[1]) {
    case FIOCLEX:
        return GRAMINE(SYS_fcntl, call->args[0], F_SETFD, FD_CLOEXEC);
    case FIONCLEX:
        return GRAMINE(SYS_fcntl, call->args[0], F_SETFD, 0);
    case FIONBIO:
    case FIONREAD:
        tell_position((int)call->args[0]);
        return forward(call, sizeof(int));
    case TCGETS:
    case TCSETS:
    case TCSETSW:
    case TCSETSF:
        return forward(call, sizeof(struct termios));
    case TCGETS2:
    case TCSETS2:
    case TCSETSW2:
    case TCSETSF2:
        return forward(call, sizeof(struct termios2));
    case TIOCGWINSZ:
        return forward(call, WINDOW_SIZE_BYTES);
    default:
        return -ENOTTY;
    }
}
