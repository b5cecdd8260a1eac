/* A short cut for a file that only this process has open, through one descriptor.
 *
 * Nobody else can then see its position. So once the file is in steady use, Gramine opens it too,
 * in place of the blank, and reads and writes it with no trip to the twin. The lease ends, and the
 * twin gets the position back, before anything could share it. */
#include <unistd.h>

#include "shim.h"

/* A lease costs about as much as this many trips. */
enum { USES_BEFORE_LEASE = 4, LEASED, REFUSED };
enum { DESCRIPTORS = 1024 };

static uint8_t states[DESCRIPTORS];

static bool is_leased(long fd)
{
    return (unsigned)fd < DESCRIPTORS && states[(unsigned)fd] == LEASED;
}

static bool lease(long fd)
{
    long flags = ASK(OP_LEASE, fd), position = reply.detail;
    long handle = failed(flags) ? flags : open_exposed(flags);
    if (failed(handle))
        return false;
    bool is_ready =
        GRAMINE(SYS_lseek, handle, position, SEEK_SET) == position && put_at(fd, handle) == fd;
    GRAMINE(SYS_close, handle);
    return is_ready;
}

void forget_lease(long fd)
{
    if ((unsigned)fd < DESCRIPTORS)
        states[(unsigned)fd] = 0;
}

/* For a call of the twin's that depends on the position. */
void tell_position(long fd)
{
    if (is_leased(fd)) {
        long position = GRAMINE(SYS_lseek, fd, 0, SEEK_CUR);
        forward(&(const struct Call){.number = SYS_lseek, .args = {fd, position, SEEK_SET}}, 0);
    }
}

void end_lease(long fd)
{
    if (is_leased(fd)) {
        tell_position(fd);
        put_at(fd, BLANK_FD);
        forget_lease(fd);
    }
}

void end_leases(void)
{
    for (int fd = 0; fd < DESCRIPTORS; fd++)
        end_lease(fd);
}

/* PASS if the twin must make the call. It also repeats one that fails, for Linux's own error. */
long transfer_leased(const struct Call *call)
{
    const unsigned fd = call->args[0];
    if (fd >= DESCRIPTORS)
        return PASS;
    if (states[fd] == USES_BEFORE_LEASE)
        states[fd] = lease(fd) ? LEASED : REFUSED;
    else if (states[fd] < USES_BEFORE_LEASE)
        states[fd]++;
    if (states[fd] != LEASED)
        return PASS;
    long result = pass_on(call);
    if (!failed(result))
        return result;
    end_lease(fd);
    states[fd] = REFUSED;
    return PASS;
}

long seek(const struct Call *call)
{
    const long fd = (int)call->args[0], whence = (int)call->args[2];
    if (is_leased(fd) && (whence == SEEK_SET || whence == SEEK_CUR))
        return pass_on(call);
    /* Only the twin knows the size. */
    long position = forward(call, 0);
    return is_leased(fd) && !failed(position) ? GRAMINE(SYS_lseek, fd, position, SEEK_SET)
                                              : position;
}
