/* poll and select, where some of the descriptors are the twin's. Neither side can wait for the
 * other's, so each is asked in turn until the deadline. */
#include <limits.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <time.h>

#include "shim.h"

enum { BATCH = 256, WORD_BITS = 64 };
static const long BILLION = 1000000000, MILLION = 1000000, THOUSAND = 1000;

/* For each of select's three sets: what to ask, and which answers count. */
static const short ASKED[3] = {POLLIN, POLLOUT, POLLPRI};
static const short COUNTED[3] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};

static bool is_select(const struct Call *call)
{
    return call->number == SYS_select || call->number == SYS_pselect6;
}

static short events_in_sets(const struct Call *call, int fd)
{
    int events = 0;
    for (int set = 0; set < 3; set++) {
        const uint64_t *words = pointer(call->args[1 + set]);
        events |= words && words[fd / WORD_BITS] >> fd % WORD_BITS & 1 ? ASKED[set] : 0;
    }
    return (short)events;
}

static int select_count(const struct Call *call)
{
    return (int)call->args[0] < 0 ? 0 : (int)smaller((int)call->args[0], MAX_DESCRIPTORS);
}

bool polls_twins(const struct Call *call)
{
    if (is_select(call)) {
        for (int fd = 0; fd < select_count(call); fd++)
            if (is_twins(fd) && events_in_sets(call, fd))
                return true;
        return false;
    }
    const struct pollfd *entries = pointer(call->args[0]);
    for (unsigned index = 0; entries && index < (unsigned)call->args[1]; index++)
        if (is_twins(entries[index].fd))
            return true;
    return false;
}

/* Fills in up to BATCH entries without waiting, and returns how many are ready. */
static long look(struct pollfd *entries, size_t count)
{
    struct pollfd sides[2][BATCH];
    size_t counts[2] = {0, 0};
    for (size_t index = 0; index < count; index++) {
        bool side = is_twins(entries[index].fd);
        sides[side][counts[side]] = entries[index];
        sides[side][counts[side]++].revents = 0;
    }
    if (counts[false])
        GRAMINE(SYS_poll, sides[false], counts[false], 0);
    if (counts[true]) {
        const uint64_t lengths[6] = {counts[true] * sizeof *entries};
        ask(OP_POLL, (const long[6]){(long)sides[true]}, lengths);
        take(sides[true], reply.length);
    }
    long ready = 0;
    for (size_t index = count; index--;) {
        bool side = is_twins(entries[index].fd);
        entries[index].revents = sides[side][--counts[side]].revents;
        ready += entries[index].revents != 0;
    }
    return ready;
}

static long look_at_entries(const struct Call *call)
{
    struct pollfd *entries = pointer(call->args[0]);
    size_t count = (unsigned)call->args[1];
    long ready = 0;
    for (size_t done = 0; done < count; done += BATCH)
        ready += look(entries + done, smaller(count - done, BATCH));
    return ready;
}

/* With `is_final`, leaves only the ready descriptors in the sets. */
static long look_at_sets(const struct Call *call, bool is_final)
{
    long ready = 0;
    for (int first = 0; first < select_count(call); first += BATCH) {
        struct pollfd entries[BATCH];
        size_t count = 0;
        for (int fd = first; fd < first + BATCH && fd < select_count(call); fd++)
            if (events_in_sets(call, fd))
                entries[count++] = (struct pollfd){fd, events_in_sets(call, fd), 0};
        look(entries, count);
        for (const struct pollfd *entry = entries; entry < entries + count; entry++) {
            if (entry->revents & POLLNVAL)
                return -EBADF;
            for (int set = 0; set < 3; set++) {
                uint64_t *words = pointer(call->args[1 + set]);
                if (!(entry->events & ASKED[set]))
                    continue;
                if (entry->revents & COUNTED[set])
                    ready++;
                else if (is_final)
                    words[entry->fd / WORD_BITS] &= ~(1UL << entry->fd % WORD_BITS);
            }
        }
    }
    return ready;
}

long poll_files(struct Call *call)
{
    const long number = call->number, *a = call->args;
    /* Seconds, and then microseconds for select or nanoseconds for the others. */
    long *timeout = number == SYS_poll ? NULL : pointer(a[is_select(call) ? 4 : 2]);
    const long unit = number == SYS_select ? THOUSAND : 1;
    if (!call->tries) {
        call->deadline = LONG_MAX;
        if (number == SYS_poll && (int)a[2] >= 0)
            call->deadline = now_ns() + (int)a[2] * MILLION;
        else if (timeout && timeout[0] < INT_MAX)
            call->deadline = now_ns() + timeout[0] * BILLION + timeout[1] * unit;
        const uint64_t *mask = number == SYS_ppoll ? pointer(a[3]) : NULL;
        if (number == SYS_pselect6 && a[5])
            mask = *(const uint64_t **)pointer(a[5]);
        call->waiting_mask = mask ? *mask : call->signal_mask;
    }
    long left = call->deadline - now_ns();
    left = left < 0 ? 0 : left;
    if (timeout && call->deadline != LONG_MAX) {
        timeout[0] = left / BILLION;
        timeout[1] = left % BILLION / unit;
    }
    long ready = is_select(call) ? look_at_sets(call, false) : look_at_entries(call);
    if (!ready && left)
        return AGAIN;
    return is_select(call) && ready >= 0 ? look_at_sets(call, true) : ready;
}

/* epoll_ctl fails as it does for an ordinary file. Go, which asks for edges, goes on without it. */
long watch_file(struct Call *call)
{
    const struct epoll_event *event = pointer(call->args[3]);
    bool is_needed = (int)call->args[1] == EPOLL_CTL_ADD && event && !(event->events & EPOLLET);
    return is_needed ? ASK(OP_WATCH, call->args[2]) : -EPERM;
}
