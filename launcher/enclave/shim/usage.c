/* CPU time and other use of the node. ../src/usage.rs says where the twin finds the figures. */
#include <sys/resource.h>
#include <sys/times.h>

#include "shim.h"

enum { NS_PER_US = 1000, NS_PER_S = 1000000000 };
/* A negative clock is the complement of a process's or thread's id, and then these bits. */
enum { CLOCK_BITS = 3, OF_THREAD = 4, KIND = 3, KIND_USER = 1, KIND_DEVICE = 3 };
/* A loop that does little but read a clock gets only so many new readings in each tick. */
enum { READINGS_PER_TICK = 8 };

/* The last reading: of a thread or the process, and of the children. */
static struct Usage used[2];
static long readings;

/* The calling thread's, or 0. */
long id_on_node(void)
{
    char text[16] = {0};
    long id = 0, fd = GRAMINE(SYS_open, "links/thread", O_RDONLY);
    if (failed(fd))
        return 0;
    GRAMINE(SYS_read, fd, text, sizeof text - 1);
    GRAMINE(SYS_close, fd);
    for (const char *digit = text; *digit >= '0' && *digit <= '9'; digit++)
        id = id * 10 + *digit - '0';
    return id;
}

long introduce_thread(struct Call *call __attribute__((unused)))
{
    return ASK(OP_THREAD, GRAMINE(SYS_gettid), id_on_node());
}

void forget_usage(void)
{
    readings = 0;
}

long now_ns(void)
{
    struct timespec now = {0, 0};
    GRAMINE(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/* `thread` is 0 for the whole process. */
static long measure(long thread)
{
    static long last_thread, last_tick;
    const long tick = now_ns() / TICK_NS;
    if (tick != last_tick || thread != last_thread)
        forget_usage();
    last_tick = tick;
    last_thread = thread;
    if (readings == READINGS_PER_TICK)
        return 0;
    long result = ASK(OP_USAGE, thread);
    if (failed(result) && thread == GRAMINE(SYS_gettid) && !introduce_thread(NULL))
        result = ASK(OP_USAGE, thread);
    take(used, reply.length);
    readings += !result;
    return result;
}

static struct timeval as_timeval(long ns)
{
    return (struct timeval){ns / NS_PER_S, ns % NS_PER_S / NS_PER_US};
}

void show_usage(const struct Usage *usage, struct rusage *shown)
{
    *shown = (struct rusage){
        .ru_utime = as_timeval(usage->user_ns),
        .ru_stime = as_timeval(usage->system_ns),
        .ru_maxrss = usage->peak_kib,
        .ru_minflt = usage->minor_faults,
        .ru_majflt = usage->major_faults,
        .ru_inblock = usage->blocks_read,
        .ru_oublock = usage->blocks_written,
    };
}

long tell_usage(struct Call *call)
{
    const int who = (int)call->args[0];
    if (who != RUSAGE_SELF && who != RUSAGE_CHILDREN && who != RUSAGE_THREAD)
        return -EINVAL;
    long result = call->args[1] ? measure(who == RUSAGE_THREAD ? GRAMINE(SYS_gettid) : 0) : -EFAULT;
    if (!result)
        show_usage(&used[who == RUSAGE_CHILDREN], pointer(call->args[1]));
    return result;
}

long tell_times(struct Call *call)
{
    struct tms *times = pointer(call->args[0]);
    long result = times ? measure(0) : 0;
    if (times && !result)
        *times = (struct tms){used[0].user_ns / TICK_NS, used[0].system_ns / TICK_NS,
                              used[1].user_ns / TICK_NS, used[1].system_ns / TICK_NS};
    return result ? result : now_ns() / TICK_NS;
}

bool is_cpu_clock(long clock)
{
    return (int)clock < 0 || (int)clock == CLOCK_PROCESS_CPUTIME_ID ||
           (int)clock == CLOCK_THREAD_CPUTIME_ID;
}

/* clock_gettime or clock_getres. Another process's clock is an error. */
long read_cpu_clock(struct Call *call)
{
    const int clock = (int)call->args[0], kind = clock < 0 ? clock & KIND : 0;
    const bool is_threads = clock < 0 ? clock & OF_THREAD : clock == CLOCK_THREAD_CPUTIME_ID;
    const long own = GRAMINE(is_threads ? SYS_gettid : SYS_getpid);
    const long named = clock < 0 ? gramines_id(~(clock >> CLOCK_BITS)) : 0;
    const long id = named ? named : own;
    if (kind == KIND_DEVICE || (!is_threads && id != own))
        return -EINVAL;
    struct timespec *time = pointer(call->args[1]);
    if (call->number == SYS_clock_getres)
        return GRAMINE(SYS_clock_getres, CLOCK_MONOTONIC, time);
    long result = time ? measure(is_threads ? id : 0) : -EFAULT;
    const long ns = used->user_ns + (kind == KIND_USER ? 0 : used->system_ns);
    if (!result)
        *time = (struct timespec){ns / NS_PER_S, ns % NS_PER_S};
    return result;
}

/* After ANSWER_STAT. The twin corrects Gramine's text, and opens the outcome at `fd`. */
long open_stat(long fd)
{
    char text[1024];
    const long thread = reply.detail, file = GRAMINE(SYS_open, take_path(), O_RDONLY);
    if (failed(file))
        return file;
    const long size = GRAMINE(SYS_read, file, text, sizeof text);
    GRAMINE(SYS_close, file);
    if (failed(size))
        return size;
    return ask(OP_STAT, (const long[6]){thread, (long)text, fd}, (const uint64_t[6]){0, size});
}
