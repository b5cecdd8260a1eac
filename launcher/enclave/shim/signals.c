/* Signals that Gramine would give otherwise than Linux, or not at all. Everything here runs on the
 * program's stack, and open to its signals. */
#include <sys/time.h>
#include <time.h>

#include "shim.h"

enum { SIGNALS = 64, NS_PER_US = 1000, US_PER_S = 1000000 };

/* The program's handlers that take a siginfo_t. */
static void (*handlers[SIGNALS + 1])(int, siginfo_t *, void *);

/* The one POSIX timer that a process can have. It is its alarm clock under another name. */
static bool has_timer;
static union sigval timer_value;

void show_sender(siginfo_t *info)
{
    if (info && info->si_signo == SIGALRM && has_timer) {
        info->si_code = SI_TIMER;
        info->si_value = timer_value;
    } else if (info && (info->si_code <= SI_USER || info->si_signo == SIGCHLD)) {
        info->si_pid = (pid_t)shown_id(info->si_pid);
    }
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    show_sender(info);
    handlers[number](number, info, context);
}

long set_action(unsigned number, const struct Action *new, struct Action *old, long mask_size)
{
    if (number > SIGNALS)
        return -EINVAL;
    void (*before)(int, siginfo_t *, void *) = handlers[number];
    struct Action wrapped;
    if (new &&new->flags & SA_SIGINFO &&is_handled(new)) {
        wrapped = *new;
        handlers[number] = wrapped.handler;
        wrapped.handler = on_signal;
        new = &wrapped;
    }
    long result = GRAMINE(SYS_rt_sigaction, number, new, old, mask_size);
    if (!result && old && old->handler == on_signal)
        old->handler = before;
    return result;
}

struct Action action_of(int number)
{
    struct Action action = {0};
    GRAMINE(SYS_rt_sigaction, number, NULL, &action, sizeof action.mask);
    return action;
}

void raise_signal(int number)
{
    GRAMINE(SYS_tkill, GRAMINE(SYS_gettid), number);
}

/* For any of the process's threads. */
void signal_process(uint64_t set)
{
    for (; set; set &= set - 1)
        GRAMINE(SYS_kill, GRAMINE(SYS_getpid), __builtin_ctzl(set) + 1);
}

uint64_t pending_signals(void)
{
    uint64_t pending = 0;
    GRAMINE(SYS_rt_sigpending, &pending, sizeof pending);
    return pending;
}

/* Those of a set whose action is the default. */
uint64_t unhandled(uint64_t set)
{
    for (uint64_t left = set; left; left &= left - 1)
        if (action_of(__builtin_ctzl(left) + 1).handler)
            set &= ~(left & -left);
    return set;
}

/* Enough for `flock -w` and `timeout`. */
long create_timer(long clock, const struct sigevent *event, int *id)
{
    bool is_alarm =
        !event || (event->sigev_notify == SIGEV_SIGNAL && event->sigev_signo == SIGALRM);
    if (has_timer || !is_alarm || (clock != CLOCK_MONOTONIC && clock != CLOCK_REALTIME))
        return -ENOSYS;
    has_timer = true;
    timer_value = event ? event->sigev_value : (union sigval){0};
    *id = 0;
    return 0;
}

static struct timeval rounded_up(struct timespec time)
{
    long us = (time.tv_nsec + NS_PER_US - 1) / NS_PER_US;
    return (struct timeval){time.tv_sec + us / US_PER_S, us % US_PER_S};
}

long set_timer(long flags, const struct itimerspec *new, const struct itimerspec *old)
{
    if (!has_timer || flags || !new || old)
        return has_timer ? -ENOSYS : -EINVAL;
    const struct itimerval alarm = {rounded_up(new->it_interval), rounded_up(new->it_value)};
    return GRAMINE(SYS_setitimer, ITIMER_REAL, &alarm, NULL);
}

long delete_timer(void)
{
    long result = set_timer(0, &(const struct itimerspec){{0, 0}, {0, 0}}, NULL);
    has_timer = false;
    return result;
}
