/* Sorting a program's system calls, and making the shim's one at a time.
 *
 * Everything up to exclusively() runs on the program's stack, where Go leaves a few hundred bytes.
 * The rest runs on the shim's own, under a lock and with signals blocked. */
#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "shim.h"

enum { FREE, HELD, AWAITED };
enum { FIRST_NAP_NS = 50000, MOST_DOUBLINGS = 8 };

bool has_threads;
uint8_t is_lacking[CALL_NUMBERS];
static int lock_state;
static _Alignas(16) char own_stack[16384];

static void lock(void)
{
    int expected = FREE;
    if (__atomic_compare_exchange_n(&lock_state, &expected, HELD, false, __ATOMIC_ACQUIRE,
                                    __ATOMIC_RELAXED))
        return;
    while (__atomic_exchange_n(&lock_state, AWAITED, __ATOMIC_ACQUIRE) != FREE)
        GRAMINE(SYS_futex, &lock_state, FUTEX_WAIT_PRIVATE, AWAITED);
}

static void unlock(void)
{
    if (__atomic_exchange_n(&lock_state, FREE, __ATOMIC_RELEASE) == AWAITED)
        GRAMINE(SYS_futex, &lock_state, FUTEX_WAKE_PRIVATE, 1);
}

static void set_mask(uint64_t mask, uint64_t *old)
{
    GRAMINE(SYS_rt_sigprocmask, SIG_SETMASK, &mask, old, sizeof mask);
}

long pass_on(const struct Call *call)
{
    const long *a = call->args;
    return gramine_call(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

static bool is_poll(long number)
{
    return number == SYS_poll || number == SYS_ppoll || number == SYS_select ||
           number == SYS_pselect6;
}

/* What the pending signals do to a call that is waiting. */
static long after_signals(const struct Call *call)
{
    const uint64_t pending = pending_signals() & ~call->waiting_mask;
    for (int number = 1; number <= 64; number++) {
        if (!(pending >> (number - 1) & 1))
            continue;
        const struct Action action = action_of(number);
        if (!is_handled(&action))
            continue;
        if (is_poll(call->number))
            return -EINTR;
        if (!(action.flags & SA_RESTART))
            return call->done ? call->done : -EINTR;
    }
    return pending ? RESTART : AGAIN;
}

static long dispatch(struct Call *call)
{
    const long *a = call->args;
    switch (call->number) {
    case SYS_open:
        return open_file(call, AT_FDCWD, pointer(a[0]), a[1], a[2]);
    case SYS_creat:
        return open_file(call, AT_FDCWD, pointer(a[0]), O_CREAT | O_WRONLY | O_TRUNC, a[1]);
    case SYS_openat:
        return open_file(call, (int)a[0], pointer(a[1]), a[2], a[3]);
    case SYS_close:
        return close_file((int)a[0]);
    case SYS_close_range:
        return close_files(a[0], a[1], a[2]);
    case SYS_dup:
        return duplicate(call, -1);
    case SYS_dup2:
    case SYS_dup3:
        return duplicate(call, (int)a[1]);
    case SYS_fcntl:
        return control_file(call);
    case SYS_ioctl:
        return control_device(call);
    case SYS_statx:
        return describe_fully(call);
    case SYS_lseek:
        return seek(call);
    case SYS_fstat:
        return is_twins(a[0]) ? forward(call, 0) : describe_own(a[0], pointer(a[1]));
    case SYS_getrlimit:
    case SYS_setrlimit:
    case SYS_prlimit64:
        return limit_resource(call);
    case SYS_getpriority:
    case SYS_setpriority:
        /* The twin keeps the value. */
        return forward(
            &(const struct Call){.number = call->number, .args = {PRIO_PROCESS, 0, a[2]}}, 0);
    case SYS_pipe:
    case SYS_pipe2:
    case SYS_socketpair:
        return make_pipe(call);
    case SYS_bind:
        return bind_socket(call);
    case SYS_connect:
        return connect_socket(call);
    case SYS_mmap:
        return map(a[0], a[1], a[2], a[3], (int)a[4], a[5]);
    case SYS_munmap:
        return unmap(call);
    case SYS_msync:
        return a[2] & MS_SYNC ? ASK(OP_SYNC, a[0], a[1]) : 0;
    case SYS_fork:
        return fork_process(call, SIGCHLD, 0);
    case SYS_vfork:
        return fork_process(call, CLONE_VFORK | SIGCHLD, 0);
    case SYS_clone:
        return fork_process(call, a[0], a[1]);
    case SYS_execve:
        return run_program(call, AT_FDCWD, a, 0);
    case SYS_execveat:
        return run_program(call, (int)a[0], a + 1, a[4]);
    case SYS_exit_group:
        return end_process(call);
    default:
        if (is_poll(call->number))
            return poll_files(call);
        return is_forwarded(call) ? forward(call, 0) : transfer(call);
    }
}

static long attempt(struct Call *call)
{
    long result = dispatch(call);
    result = result == AGAIN ? after_signals(call) : result;
    if (result == -EINTR && call->opening >= 0)
        close_file(call->opening);
    return result;
}

long exclusively(struct Call *call, long (*function)(struct Call *))
{
    set_mask(~0UL, &call->signal_mask);
    call->waiting_mask = call->signal_mask;
    call->done = 0;
    call->opening = -1;
    long result = AGAIN;
    for (call->tries = 0; result == AGAIN || result == RESTART; call->tries++) {
        lock();
        result = call_on_stack(call, function, own_stack + sizeof own_stack);
        unlock();
        if (result == RESTART || result == -EINTR) {
            set_mask(call->waiting_mask, NULL);
            set_mask(~0UL, NULL);
        } else if (result == AGAIN && (has_threads || is_poll(call->number))) {
            /* The twin did not wait, since other threads or descriptors may need the shim. */
            struct timespec nap = {0, (long)FIRST_NAP_NS << smaller(call->tries, MOST_DOUBLINGS)};
            GRAMINE(SYS_nanosleep, &nap, NULL);
        }
    }
    set_mask(call->signal_mask, NULL);
    return result;
}

static bool is_own_id(long id)
{
    return !(int)id || gramines_id(id) == GRAMINE(SYS_getpid);
}

static bool is_shims(const struct Call *call)
{
    const long *a = call->args;
    switch (call->number) {
    case SYS_pread64:
    case SYS_pwrite64:
    case SYS_preadv:
    case SYS_pwritev:
        return is_twins(a[0]);
    case SYS_close:
        forget_pipe(a[0]);
        __attribute__((fallthrough));
    case SYS_ioctl:
        return is_twins(a[0]) || is_reserved(a[0]);
    case SYS_prlimit64:
        return is_own_id(a[0]);
    case SYS_getpriority:
    case SYS_setpriority:
        return (int)a[0] == PRIO_PROCESS && is_own_id(a[1]);
    case SYS_bind:
    case SYS_connect:
        return names_socket_file(call);
    case SYS_mmap:
        return (a[3] & MAP_SHARED) || (!(a[3] & MAP_ANONYMOUS) && is_twins(a[4]));
    case SYS_munmap:
    case SYS_msync:
        return has_shared_mappings;
    case SYS_clone:
        has_threads |= (a[0] & CLONE_THREAD) != 0;
        return !(a[0] & CLONE_THREAD);
    case SYS_open:
    case SYS_creat:
    case SYS_openat:
    case SYS_close_range:
    case SYS_dup:
    case SYS_dup2:
    case SYS_dup3:
    case SYS_fcntl:
    case SYS_pipe:
    case SYS_pipe2:
    case SYS_socketpair:
    case SYS_getrlimit:
    case SYS_setrlimit:
    case SYS_statx:
    case SYS_fstat:
    case SYS_fork:
    case SYS_vfork:
    case SYS_execve:
    case SYS_execveat:
    case SYS_exit_group:
        return true;
    default:
        return is_poll(call->number) ? polls_twins(call) : is_forwarded(call);
    }
}

static long refuse(struct Call *call)
{
    return ASK(OP_REFUSED, call->number);
}

/* Only the C library's probes ask for netlink, or for a Unix socket of datagrams. */
static long make_socket(struct Call *call)
{
    long result = pass_on(call), family = (int)call->args[0];
    if (result == -EPROTONOSUPPORT && family != AF_NETLINK && family != AF_UNIX)
        exclusively(call, refuse);
    return result;
}

static bool passes_descriptors(const struct msghdr *message)
{
    const struct cmsghdr *first = message ? CMSG_FIRSTHDR(message) : NULL;
    return first && first->cmsg_level == SOL_SOCKET && first->cmsg_type == SCM_RIGHTS;
}

long intercept(struct Call *call)
{
    const long *a = call->args;
    call->number = (int)call->number;
    if ((unsigned long)call->number < CALL_NUMBERS && is_lacking[call->number])
        return exclusively(call, refuse);
    switch (call->number) {
    /* Programs fall back on plainer calls. */
    case SYS_clone3:
    case SYS_openat2:
    case SYS_preadv2:
    case SYS_pwritev2:
    case SYS_copy_file_range:
    case SYS_splice:
    case SYS_io_uring_setup:
    case SYS_sendfile:
        return -ENOSYS;
    case SYS_epoll_ctl:
        return is_twins(a[2]) ? exclusively(call, watch_file) : PASS;
    case SYS_getrusage:
        return exclusively(call, tell_usage);
    case SYS_times:
        return exclusively(call, tell_times);
    case SYS_clock_gettime:
    case SYS_clock_getres:
        return is_cpu_clock(a[0]) ? exclusively(call, read_cpu_clock) : PASS;
    case SYS_clock_nanosleep:
        return is_cpu_clock(a[0]) ? -EOPNOTSUPP : PASS;
    /* The C library starts each thread with this call. Other threads may ask for its clock. */
    case SYS_set_robust_list:
        if (has_threads)
            exclusively(call, introduce_thread);
        return PASS;
    case SYS_socket:
        return make_socket(call);
    case SYS_fchdir:
        return is_twins(a[0]) ? exclusively(call, attempt) : -EACCES;
    case SYS_sendmsg:
        if (passes_descriptors(pointer(a[1])))
            return exclusively(call, refuse);
        __attribute__((fallthrough));
    case SYS_read:
    case SYS_readv:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_sendto:
    case SYS_write:
    case SYS_writev:
        return is_twins(a[0]) ? exclusively(call, attempt) : transfer_inside(call);
    case SYS_rt_sigaction:
        return set_action(a[0], pointer(a[1]), pointer(a[2]), a[3]);
    case SYS_timer_create:
        return create_timer((int)a[0], pointer(a[1]), pointer(a[2]));
    case SYS_timer_settime:
        return set_timer((int)a[1], pointer(a[2]), pointer(a[3]));
    case SYS_timer_delete:
        return delete_timer();
    case SYS_wait4:
        return await_child(call);
    case SYS_waitid:
        return await_change(call);
    default:
        return is_shims(call) ? exclusively(call, attempt) : call_with_ids(call);
    }
}
