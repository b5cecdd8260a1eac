/* From the trace of every address to messages that hold a sample of the pages and lines.
 *
 * A page or line is either always in the sample or never, so the distances between its uses are
 * those of the whole trace, divided by the sampling rate (Waldspurger et al., SHARDS, FAST 2015).
 * Exactly one is taken from each aligned group, so an array's share of the sample is exact. */
#include "counter.h"

#include <pub_tool_libcassert.h>
#include <pub_tool_libcbase.h>
#include <pub_tool_libcfile.h>
#include <pub_tool_libcproc.h>
#include <pub_tool_vki.h>

/* Moves a descriptor out of the program's reach. Valgrind exports it, but in no public header. */
extern Int VG_(safe_fd)(Int descriptor);

/* Logs of sizes. profiler/src/count/tally.rs has the same figures. */
enum { PAGE_BITS = 12, PAGE_GROUP_BITS = 5, LINE_GROUP_BITS = 9 };
/* Lines that a cache of 16 KiB would hold are not looked at again. */
enum { RECENT_LINES = 256 };
/* A message is at most PIPE_BUF bytes, so those of different processes never mix. */
enum { HEADER_WORDS = 7, MESSAGE_TOUCHES = 512 - HEADER_WORDS };

static struct {
    ULong pid, event, instructions, accesses, stores, serial_loads, length;
    /* The number of a group, doubled, plus one for a group of lines. */
    ULong touches[MESSAGE_TOUCHES];
} message;

Bool drags;
ULong pending;
Addr trace[TRACE_LENGTH];
static Addr recent[RECENT_LINES];
static Addr last_page;
static Int channel;

/* Counting has been given up, or the profiler is gone. Nobody wants this run any more. */
static void abandon(void)
{
    VG_(exit)(1);
}

static void write_message(enum event event)
{
    Int size = (Int)((HEADER_WORDS + message.length) * sizeof(ULong));
    message.event = event;
    Int written;
    do
        written = VG_(write)(channel, &message, size);
    while (written == -VKI_EINTR);
    if (written != size)
        abandon();
    message.instructions = message.accesses = message.stores = message.serial_loads = 0;
    message.length = 0;
}

static inline Bool is_sampled(Addr unit, int group_bits)
{
    ULong mixed = (unit >> group_bits) * 0x9E3779B97F4A7C15ULL;
    mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15ULL;
    return mixed >> (64 - group_bits) == (unit & ((1U << group_bits) - 1));
}

static inline void append(ULong touch)
{
    message.touches[message.length++] = touch;
    if (message.length == MESSAGE_TOUCHES)
        write_message(EVENT_RUNNING);
}

static inline void touch_page(Addr page)
{
    if (UNLIKELY(is_sampled(page, PAGE_GROUP_BITS)) && page != last_page) {
        last_page = page;
        append(page >> PAGE_GROUP_BITS << 1);
    }
}

static void sample(ULong length)
{
#pragma GCC unroll 8
    for (ULong i = 0; i < length; i++) {
        Addr line = trace[i] >> LINE_BITS;
        Addr *slot = &recent[line % RECENT_LINES];
        if (LIKELY(*slot == line))
            continue;
        *slot = line;
        touch_page(line >> (PAGE_BITS - LINE_BITS));
        if (UNLIKELY(is_sampled(line, LINE_GROUP_BITS)))
            append(line >> LINE_GROUP_BITS << 1 | 1);
    }
}

static ULong field(int from, int to)
{
    return (pending >> from) & ((1ULL << (to - from)) - 1);
}

void trace_drain(void)
{
    ULong length = field(PENDING_TRACE_BYTES, PENDING_ACCESSES) / sizeof(Addr);
    ULong accesses = field(PENDING_ACCESSES, PENDING_STORES);
    message.accesses += accesses;
    message.stores += field(PENDING_STORES, PENDING_SERIAL_LOADS);
    message.serial_loads += field(PENDING_SERIAL_LOADS, PENDING_INSTRUCTIONS);
    message.instructions += pending >> PENDING_INSTRUCTIONS;
    for (ULong turns = drags ? 4 * (pending >> PENDING_INSTRUCTIONS) + 32 * accesses : 0; turns > 0;
         turns--)
        __asm__ volatile("");
    pending = 0;
    sample(length);
    /* The profiler shows progress, also for a program that touches little. */
    if (message.instructions > 1U << 27)
        write_message(EVENT_RUNNING);
}

void trace_touch_pages(Addr start, SizeT length)
{
    trace_drain();
    for (Addr page = start >> PAGE_BITS; page << PAGE_BITS < start + length; page++)
        touch_page(page);
}

void trace_send(enum event event)
{
    trace_drain();
    write_message(event);
}

void trace_restart(void)
{
    VG_(memset)(recent, 0, sizeof(recent));
    last_page = 0;
    message.pid = (ULong)VG_(getpid)();
    write_message(EVENT_STARTED);
}

void trace_open(const HChar *fifo)
{
    /* Without a reader, this fails where an ordinary open would wait for ever. */
    Int trial = VG_(fd_open)(fifo, VKI_O_WRONLY | VKI_O_NONBLOCK, 0);
    Int opened = trial < 0 ? trial : VG_(fd_open)(fifo, VKI_O_WRONLY, 0);
    if (opened < 0)
        abandon();
    VG_(close)(trial);
    channel = VG_(safe_fd)(opened);
    trace_restart();
}
