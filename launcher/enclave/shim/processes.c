/* fork, execve and the end of a process, each of which the twin must follow. */
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "shim.h"

enum {
    NEW_NAMESPACES = CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER |
                     CLONE_NEWPID | CLONE_NEWNET
};

/* vfork's child shares its parent's memory, and often leaves the reason for a failure on the
 * parent's stack. Here it has a copy, so it sends back the top of that stack if it fails. */
enum { SPAWNER_WORDS = 128 };
static long *spawner_stack;

static long expect_spawn(int ends[2])
{
    long result = GRAMINE(SYS_pipe2, ends, 0);
    return failed(result) ? result : move_to_slot(ends[1], SPAWNER_FD);
}

static void await_spawn(long from_child, long *stack, const long *before)
{
    long after[SPAWNER_WORDS];
    if (GRAMINE(SYS_read, from_child, after, sizeof after) != sizeof after)
        return;
    for (int index = 0; index < SPAWNER_WORDS; index++)
        if (after[index] != before[index])
            stack[index] = after[index];
}

long fork_process(struct Call *call, long flags, long stack)
{
    if (flags & CLONE_VM && !(flags & CLONE_VFORK))
        return -EINVAL;
    if (flags & NEW_NAMESPACES)
        return ASK(OP_REFUSED, SYS_clone);
    /* As on Linux, a signal that has come is taken before the fork. bash blocks it meanwhile. If
     * it came to the whole group during this call, and will end the parent, it ends the child too.
     * A parent that handles it may be forking because of it, to clean up. */
    const uint64_t earlier = pending_signals(), awaited = ASK(OP_FORKING, 0);
    const uint64_t pending = pending_signals();
    if (pending & ~call->signal_mask)
        return RESTART;
    const bool is_spawn = flags & CLONE_VFORK;
    end_leases();
    struct Invitation invitation;
    long pid = ASK(OP_FORK, is_spawn);
    if (failed(pid))
        return pid;
    take(&invitation, sizeof invitation);
    if (failed(connect_twin(&invitation, CHILD_LINK_FD)))
        stop(LACK_LISTENING);

    long *own_stack = pointer(call->stack), before[SPAWNER_WORDS];
    int ends[2] = {-1, -1};
    if (is_spawn) {
        memcpy(before, own_stack, sizeof before);
        pid = expect_spawn(ends);
    }
    /* Gramine's vfork is a fork too. The child moves to its own stack as it leaves the shim. */
    const long *a = call->args;
    if (!failed(pid))
        pid = GRAMINE(SYS_clone, flags & ~(CLONE_VM | CLONE_VFORK), 0, a[2], a[3], a[4]);
    if (failed(pid))
        stop(LACK_FORK);
    end_turns();
    if (!pid) {
        GRAMINE(SYS_dup2, CHILD_LINK_FD, LINK_FD);
        has_threads = false;
        delete_timer();
        forget_usage();
        spawner_stack = is_spawn ? own_stack : NULL;
        call->stack = stack ? stack : call->stack;
    }
    GRAMINE(SYS_dup2, BLANK_FD, CHILD_LINK_FD);
    if (is_spawn == (pid != 0))
        GRAMINE(SYS_dup2, BLANK_FD, SPAWNER_FD);
    if (is_spawn && pid)
        await_spawn(ends[0], own_stack, before);
    if (is_spawn)
        GRAMINE(SYS_close, ends[0]);
    if (pid)
        ASK(OP_FORKED, pid);
    else
        signal_process(ASK(OP_FORKED, GRAMINE(SYS_getpid), id_on_node()) |
                       unhandled(awaited & pending & ~earlier));
    return shown_id(pid);
}

/* `rest` is the path, the arguments and the environment. Gramine runs a new shim, which loads the
 * program that the twin has found. */
long run_program(struct Call *call, long folder, const long rest[3], long flags)
{
    static const char *const none[] = {NULL};
    if (!rest[0])
        return -EFAULT;
    end_leases();
    const uint64_t lengths[6] = {0, text_size(pointer(rest[0])), 0, sizeof carried};
    carried.signal_mask = call->signal_mask;
    long result = ask(OP_EXEC, (const long[6]){folder, rest[0], flags, (long)&carried}, lengths);
    if (result < 0)
        return result;
    const char *const *argv = rest[1] ? pointer(rest[1]) : none;
    const char *const *environment = rest[2] ? pointer(rest[2]) : none;
    if (!reply.length)
        return GRAMINE(SYS_execve, "shim", argv, environment);

    /* A script's interpreters and its path go in place of the first argument. */
    size_t count = 0, text_bytes = reply.length;
    while (argv[count])
        count++;
    size_t list_bytes = (text_bytes + count + 1) * sizeof *argv, size = list_bytes + text_bytes;
    long area = checked(
        GRAMINE(SYS_mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1));
    const char **words = pointer(area), **next = words;
    char *text = pointer(area + (long)list_bytes);
    take(text, text_bytes);
    for (const char *word = text; word < text + text_bytes; word += text_size(word))
        *next++ = word;
    if (count)
        memcpy(next, argv + 1, (count - 1) * sizeof *argv);
    result = GRAMINE(SYS_execve, "shim", words, environment);
    GRAMINE(SYS_munmap, area, size);
    return result;
}

/* The files are closed, and so their locks gone, before the parent hears of the end. */
long end_process(struct Call *call)
{
    if (spawner_stack)
        GRAMINE(SYS_write, SPAWNER_FD, spawner_stack, SPAWNER_WORDS * sizeof(long));
    if (ASK(OP_EXIT, call->args[0]) == 1) {
        /* Gramine's other processes need the first. They may be reading from its pipes. */
        close_files(0, ~0U, 0);
        ASK(OP_LINGER, 0);
    }
    return pass_on(call);
}

/* The arguments are the child, whether a signal killed it, and where its usage goes. */
static long tell_twin(struct Call *call)
{
    struct Usage usage;
    ASK(OP_WAITED, call->args[0], call->args[1]);
    take(&usage, sizeof usage);
    forget_usage();
    if (call->args[2])
        show_usage(&usage, pointer(call->args[2]));
    return 0;
}

static void bury(long pid, bool was_killed, long usage)
{
    exclusively(&(struct Call){.args = {pid, was_killed, usage}}, tell_twin);
}

static bool ignores_children(void)
{
    const struct Action action = action_of(SIGCHLD);
    return (uintptr_t)action.handler == (uintptr_t)SIG_IGN || action.flags & SA_NOCLDWAIT;
}

/* Runs on the program's stack, and open to its signals. */
long await_child(struct Call *call)
{
    int status = 0;
    long pid = 0;
    do {
        pid = GRAMINE(SYS_wait4, gramines_id(call->args[0]), &status, call->args[2]);
        if (pid > 0)
            bury(pid, WIFSIGNALED(status), call->args[3]);
    } while (pid > 0 && ignores_children());
    if (pid > 0 && call->args[1])
        *(int *)pointer(call->args[1]) = status;
    return shown_id(pid);
}

/* waitid. Runs as await_child() does. */
long await_change(struct Call *call)
{
    static siginfo_t unwanted;
    const long *a = call->args;
    siginfo_t *info = a[2] ? pointer(a[2]) : &unwanted;
    long result = GRAMINE(SYS_waitid, a[0], gramines_id(a[1]), info, a[3]);
    if (failed(result))
        return result;
    if (info->si_pid && !(a[3] & WNOWAIT))
        bury(info->si_pid, info->si_code != CLD_EXITED, a[4]);
    show_sender(info);
    return result;
}
