/* The clusters of a block's accesses, and the code that traces them. */
#include "record.h"

#include <pub_tool_mallocfree.h>

/* The base of a constant address. */
#define ZERO IRTemp_INVALID

void record_begin(struct recorder *recorder, const IRSB *in, IRSB *out, IRExpr *cursor)
{
    Int count = in->tyenv->types_used;
    *recorder = (struct recorder){
        .out = out,
        .cursor = cursor,
        .places = VG_(calloc)("teesched.places", count + 1, sizeof(struct place)),
    };
    for (Int temporary = 0; temporary < count; temporary++)
        recorder->places[temporary].base = temporary;
}

void record_end(struct recorder *recorder)
{
    VG_(free)(recorder->places);
}

static struct place place_of(const struct recorder *recorder, const IRExpr *atom)
{
    if (atom->tag == Iex_RdTmp)
        return recorder->places[atom->Iex.RdTmp.tmp];
    return (struct place){ZERO, atom->Iex.Const.con->Ico.U64};
}

void record_definition(struct recorder *recorder, IRTemp temporary, const IRExpr *value)
{
    if (value->tag != Iex_Binop || value->Iex.Binop.arg2->tag != Iex_Const ||
        (value->Iex.Binop.op != Iop_Add64 && value->Iex.Binop.op != Iop_Sub64))
        return;
    struct place place = place_of(recorder, value->Iex.Binop.arg1);
    ULong step = value->Iex.Binop.arg2->Iex.Const.con->Ico.U64;
    place.distance += value->Iex.Binop.op == Iop_Add64 ? step : -step;
    recorder->places[temporary] = place;
}

static void append(struct recorder *recorder, IRExpr *address)
{
    IRExpr *offset = word((Addr)&trace[recorder->length++]);
    IRExpr *slot = bind(recorder->out, IRExpr_Binop(Iop_Add64, recorder->cursor, offset));
    addStmtToIRSB(recorder->out, IRStmt_Store(Iend_LE, slot, address));
}

static void append_end(struct recorder *recorder, const struct cluster *cluster, Long end)
{
    if (end == 0)
        return;
    IRTemp base = cluster->first.base;
    IRExpr *distance = word(cluster->first.distance + end);
    append(recorder, base == ZERO ? distance
                                  : bind(recorder->out,
                                         IRExpr_Binop(Iop_Add64, IRExpr_RdTmp(base), distance)));
}

/* The cluster's first access is in the trace already. */
static void append_ends(struct recorder *recorder, const struct cluster *cluster)
{
    append_end(recorder, cluster, cluster->lowest);
    append_end(recorder, cluster, cluster->highest);
}

void record_flush(struct recorder *recorder)
{
    for (Int i = 0; i < recorder->cluster_count; i++)
        append_ends(recorder, &recorder->clusters[i]);
    recorder->cluster_count = 0;
}

static Bool joins(struct cluster *cluster, struct place place)
{
    Long at = (Long)(place.distance - cluster->first.distance), reach = 1 << LINE_BITS;
    if (place.base != cluster->first.base || at < cluster->highest - reach ||
        at > cluster->lowest + reach)
        return False;
    if (at < cluster->lowest)
        cluster->lowest = at;
    if (at > cluster->highest)
        cluster->highest = at;
    return True;
}

/* An access that its guard turns off is traced as one to address zero. */
void record_access(struct recorder *recorder, IRExpr *address, IRExpr *guard)
{
    if (guard) {
        append(recorder, bind(recorder->out, IRExpr_ITE(guard, address, word(0))));
        return;
    }
    struct place place = place_of(recorder, address);
    for (Int i = 0; i < recorder->cluster_count; i++)
        if (joins(&recorder->clusters[i], place))
            return;
    if (recorder->cluster_count == MAX_CLUSTERS)
        record_flush(recorder);
    recorder->clusters[recorder->cluster_count++] = (struct cluster){.first = place};
    append(recorder, address);
}
