/* Gramine's pipes and socket pairs, which stay inside the enclaves.
 *
 * Under SGX each is a TLS session, and a fork copies the session's state. An end therefore passes
 * from a parent to one child, but not back or on to another: that one's state would be out of date.
 * So each process takes a turn before it uses an end, and the twins see that no turn is taken
 * twice. */
#include "shim.h"

bool takes_turns;

static struct PipeEnd *end_at(long fd)
{
    return (unsigned)fd < PIPE_DESCRIPTORS && carried.pipes[(unsigned)fd].id
               ? &carried.pipes[(unsigned)fd]
               : NULL;
}

static void set_end(long fd, struct PipeEnd end)
{
    if ((unsigned)fd < PIPE_DESCRIPTORS)
        carried.pipes[(unsigned)fd] = end;
    else if (end.id && takes_turns)
        stop(LACK_DESCRIPTORS);
}

void forget_pipe(long fd)
{
    set_end(fd, (struct PipeEnd){0});
}

void copy_pipe(long from, long to)
{
    set_end(to, end_at(from) ? *end_at(from) : (struct PipeEnd){0});
}

/* The same for both ends, and 0 for any other descriptor. */
long pipe_number(long fd)
{
    return end_at(fd) ? end_at(fd)->id / 2 : 0;
}

/* pipe, pipe2 or socketpair. */
long make_pipe(struct Call *call)
{
    const int *fds = pointer(call->args[call->number == SYS_socketpair ? 3 : 0]);
    long result = pass_on(call);
    if (result == -EPROTONOSUPPORT)
        ASK(OP_REFUSED, call->number);
    if (result)
        return result;
    uint32_t id = ASK(OP_PIPE, 0);
    set_end(fds[0], (struct PipeEnd){.id = id});
    set_end(fds[1], (struct PipeEnd){.id = id + 1});
    return 0;
}

/* On both sides of a fork. */
void end_turns(void)
{
    for (int fd = 0; fd < PIPE_DESCRIPTORS; fd++)
        carried.pipes[fd].has_turn = false;
}

static long take_turn(struct Call *call)
{
    const struct PipeEnd *own = end_at(call->args[0]);
    if (!own || own->has_turn)
        return 0;
    const struct PipeEnd next = {own->id, (uint16_t)(own->turn + 1), true};
    ASK(OP_TURN, own->id, own->turn);
    for (int fd = 0; fd < PIPE_DESCRIPTORS; fd++)
        if (carried.pipes[fd].id == next.id)
            carried.pipes[fd] = next;
    return 0;
}

/* A read or write on one of Gramine's descriptors. Runs on the program's stack. */
long transfer_inside(struct Call *call)
{
    const struct PipeEnd *end = end_at(call->args[0]);
    if (end && takes_turns && !end->has_turn)
        exclusively(call, take_turn);
    if (!end || (call->number != SYS_write && call->number != SYS_writev))
        return PASS;
    /* The pipe is a socket, which gives another error if its reader left data behind. */
    long result = pass_on(call);
    if (result != -ECONNRESET)
        return result;
    raise_signal(SIGPIPE);
    return -EPIPE;
}
