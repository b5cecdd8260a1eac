/* Adding the code that appends a block's addresses to the trace.
 *
 * Accesses that lie within a line's length of each other, as a function's pushes do, touch no line
 * but those of the lowest and the highest. The ones in between are left out. */
#ifndef TEESCHED_RECORD_H
#define TEESCHED_RECORD_H

#include "counter.h"

/* An address, as a constant distance from a temporary. */
struct place {
    IRTemp base;
    ULong distance;
};

/* Accesses within a line's length of each other. Its ends are counted from the first. */
struct cluster {
    struct place first;
    Long lowest, highest;
};

enum { MAX_CLUSTERS = 8 };

struct recorder {
    IRSB *out;
    /* The length of the trace on entry, in bytes, and how many addresses the block has added. */
    IRExpr *cursor;
    ULong length;
    /* For each temporary. */
    struct place *places;
    struct cluster clusters[MAX_CLUSTERS];
    Int cluster_count;
};

void record_begin(struct recorder *recorder, const IRSB *in, IRSB *out, IRExpr *cursor);
void record_definition(struct recorder *recorder, IRTemp temporary, const IRExpr *value);
void record_access(struct recorder *recorder, IRExpr *address, IRExpr *guard);
/* Completes the trace of the accesses so far. */
void record_flush(struct recorder *recorder);
void record_end(struct recorder *recorder);

#endif
