/* The ids of processes, groups and users.
 *
 * Gramine numbers every job's processes from 1, so two jobs in one directory would both write
 * `tmp.$$`. Programs therefore see each id with the job's own offset added. The offset is above
 * all of Gramine's ids, so one that a program got without it is still understood. */
#include "shim.h"

long id_offset;

long shown_id(long id)
{
    return id > 0 ? id + id_offset : id;
}

/* A negative id is a group's. */
long gramines_id(long shown)
{
    int id = (int)shown;
    return id > id_offset ? id - id_offset : id < -id_offset ? id + id_offset : id;
}

/* Gramine lacks these calls, without which `make` can start no program. A job has one user. */
static long keep_ids(const long *wanted, int count, long own)
{
    for (int index = 0; index < count; index++)
        if ((int)wanted[index] != -1 && (int)wanted[index] != (int)own)
            return -EPERM;
    return 0;
}

static long tell_ids(const long *places, long own)
{
    for (int index = 0; index < 3; index++)
        *(int *)pointer(places[index]) = (int)own;
    return 0;
}

static long await_signal(const struct Call *call)
{
    long result = pass_on(call);
    if (!failed(result))
        show_sender(pointer(call->args[1]));
    return result;
}

/* setsid or setpgid. Gramine knows only a process's own group, and the twins know them all. */
static long join_group(struct Call *call)
{
    const long own = GRAMINE(SYS_getpid);
    long pid = call->number == SYS_setpgid ? gramines_id(call->args[0]) : 0;
    long group = call->number == SYS_setpgid ? gramines_id(call->args[1]) : 0;
    pid = pid ? pid : own;
    long result = pid == own ? GRAMINE(call->number, 0, group) : 0;
    if (failed(result))
        return result;
    long joined = ASK(OP_JOIN, pid, group ? group : pid);
    return failed(joined) ? joined : shown_id(result);
}

static long signal_group(struct Call *call)
{
    const long own = GRAMINE(SYS_getpid), signal = call->args[1];
    long result = -ESRCH;
    bool is_member = false;
    for (long left = ASK(OP_MEMBERS, -gramines_id(call->args[0])); left > 0; left--) {
        int pid = 0;
        take(&pid, sizeof pid);
        is_member |= pid == own;
        if (pid != own && !GRAMINE(SYS_kill, pid, signal))
            result = 0;
    }
    ASK(OP_SIGNALLED, (int)signal);
    return is_member ? GRAMINE(SYS_kill, own, signal) : result;
}

/* An orphan's parent is init. */
static long parent_id(void)
{
    long parent = GRAMINE(SYS_getppid);
    return parent && GRAMINE(SYS_kill, parent, 0) ? 1 : shown_id(parent);
}

static bool suspends(long signal)
{
    return (int)signal >= SIGSTOP && (int)signal <= SIGTTOU;
}

static long refuse_to_suspend(struct Call *call __attribute__((unused)))
{
    stop(LACK_SUSPENDING);
}

/* PASS for a call that has no id in it. Runs on the program's stack, and open to its signals. */
long call_with_ids(struct Call *call)
{
    const long number = call->number, *a = call->args;
    if (((number == SYS_kill || number == SYS_tkill) && suspends(a[1])) ||
        (number == SYS_tgkill && suspends(a[2])))
        return exclusively(call, refuse_to_suspend);
    switch (number) {
    case SYS_getpid:
    case SYS_gettid:
    case SYS_getpgrp:
    case SYS_getpgid:
    case SYS_getsid:
        return shown_id(GRAMINE(number, gramines_id(a[0])));
    case SYS_getppid:
        return parent_id();
    case SYS_setsid:
    case SYS_setpgid:
        return exclusively(call, join_group);
    case SYS_tgkill:
        return GRAMINE(number, gramines_id(a[0]), gramines_id(a[1]), a[2]);
    case SYS_kill:
        if ((int)a[0] <= 0 && (int)a[0] != -1)
            return exclusively(call, signal_group);
        __attribute__((fallthrough));
    case SYS_tkill:
    case SYS_prlimit64:
    case SYS_sched_getaffinity:
    case SYS_sched_setaffinity:
    case SYS_sched_getparam:
    case SYS_sched_setparam:
    case SYS_sched_getscheduler:
    case SYS_sched_setscheduler:
        return GRAMINE(number, gramines_id(a[0]), a[1], a[2], a[3]);
    case SYS_rt_sigtimedwait:
        return await_signal(call);
    case SYS_setreuid:
    case SYS_setresuid:
        return keep_ids(a, number == SYS_setreuid ? 2 : 3, GRAMINE(SYS_getuid));
    case SYS_setregid:
    case SYS_setresgid:
        return keep_ids(a, number == SYS_setregid ? 2 : 3, GRAMINE(SYS_getgid));
    case SYS_getresuid:
        return tell_ids(a, GRAMINE(SYS_getuid));
    case SYS_getresgid:
        return tell_ids(a, GRAMINE(SYS_getgid));
    default:
        return PASS;
    }
}
