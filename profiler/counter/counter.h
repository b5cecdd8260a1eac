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

/* Instrumented code appends each address to `trace`, and keeps all its counts in the one word
 * `pending`, so that leaving a block costs a single addition. These are the fields' positions. */
enum {
    PENDING_TRACE_BYTES = 0,
    PENDING_STORES = 16,
    PENDING_SERIAL_LOADS = 29,
    PENDING_INSTRUCTIONS = 42,
};
/* A block that starts below these marks cannot overflow any field, or the trace. */
#define PENDING_FULL (1ULL << 14 | 1ULL << 62)
#define TRACE_LENGTH 4096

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

/* instrument.c and fma.c. Each returns a new block. */
IRSB *instrument(IRSB *in);
IRSB *lower_fma(IRSB *in);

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

#endif
