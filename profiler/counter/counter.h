/* A Valgrind tool that counts a process's instructions, loads and stores, and sends a sample of
 * the pages and cache lines that it touches to the profiler. profiler/src/count/ is the reader. */
#ifndef TEESCHED_COUNTER_H
#define TEESCHED_COUNTER_H

#include <pub_tool_basics.h>
#include <pub_tool_tooliface.h>

/* What a message says of its process. The same list is in profiler/src/count/tally.rs. */
enum event {
    EVENT_RUNNING,
    EVENT_STARTED,        /* it has a new address space */
    EVENT_EXECUTING,      /* it is about to become another program */
    EVENT_UNDECODABLE,    /* it reached an instruction that Valgrind lacks */
    EVENT_PRIVILEGED,     /* it tried to run a setuid or setgid program */
    EVENT_REFUSED_MEMORY, /* Valgrind had no room for a mapping that it asked for */
    EVENT_FINISHED,
};

/* Instrumented code appends addresses to `trace`, and keeps all its counts in the one word
 * `pending`, so that leaving a block costs a single addition. These are the fields' positions. */
enum {
    PENDING_TRACE_BYTES = 0,
    PENDING_ACCESSES = 15,
    PENDING_STORES = 27,
    PENDING_SERIAL_LOADS = 39,
    PENDING_INSTRUCTIONS = 51,
};
/* A block that starts below these marks cannot overflow any field, or the trace. No field but the
 * instructions grows faster than the accesses. */
#define PENDING_FULL (1ULL << (PENDING_STORES - 1) | 1ULL << 63)
#define TRACE_LENGTH ((1 << PENDING_ACCESSES) / sizeof(Addr))
/* The log of a cache line's size. */
enum { LINE_BITS = 6 };

/* Makes the run several times as slow, to show whether a program's work depends on the clock. */
extern Bool drags;
extern ULong pending;
extern Addr trace[TRACE_LENGTH];

/* trace.c */
void trace_open(const HChar *fifo);
void trace_drain(void);
void trace_touch_pages(Addr start, SizeT length);
void trace_send(enum event event);
void trace_restart(void);

/* instrument.c and vector_join.c. Each returns a new block. */
IRSB *instrument(IRSB *in);
IRSB *join_vectors(IRSB *in);

/* shortcut.c */
void add_shortcut(IRSB *block, ThreadId thread);

/* Appends `temporary = value` to the block, which keeps it flat, and returns the temporary. */
static inline IRExpr *bind(IRSB *out, IRExpr *value)
{
    IRTemp temporary = newIRTemp(out->tyenv, typeOfIRExpr(out->tyenv, value));
    addStmtToIRSB(out, IRStmt_WrTmp(temporary, value));
    return IRExpr_RdTmp(temporary);
}

static inline IRExpr *word(ULong value)
{
    return IRExpr_Const(IRConst_U64(value));
}

/* A call that the optimiser moves no load across. */
static inline IRDirty *ordered_call(const HChar *name, void *function, IRExpr **arguments)
{
    IRDirty *call = unsafeIRDirty_0_N(0, name, function, arguments);
    call->mFx = Ifx_Modify;
    call->mAddr = word((Addr)&pending);
    call->mSize = sizeof(pending);
    return call;
}

#endif
