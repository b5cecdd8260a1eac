/* Running fused multiply-adds at a useful speed.
 *
 * Valgrind splits each into lanes and emulates every lane in software, hundreds of times slower
 * than the CPU. Here the lanes are put together again, and multiplied and added as vectors. The
 * product is then rounded, so a result can differ in its last bit. */
#include "counter.h"

#include <pub_tool_mallocfree.h>

/* A floating-point temporary, as one lane of a 128-bit vector. */
struct lane {
    IRExpr *value;
    /* The first lane of the vector, and the one after this. */
    struct lane *first, *next;
    /* The lane that the same instruction defined before this one. */
    struct lane *earlier;
    Int index, size;
    /* In a first lane: how many lanes were found, how many of them are written to a register,
     * and the whole vector. */
    Int found, written;
    IRExpr *vector;
};

static Bool is_fma(const IRExpr *value)
{
    return value->tag == Iex_Qop &&
           (value->Iex.Qop.details->op == Iop_MAddF32 || value->Iex.Qop.details->op == Iop_MAddF64);
}

static Bool is_negation(const IRExpr *value)
{
    return value->tag == Iex_Unop &&
           (value->Iex.Unop.op == Iop_NegF32 || value->Iex.Unop.op == Iop_NegF64);
}

static struct lane *lane_of(struct lane *lanes, const IRExpr *atom)
{
    return atom->tag == Iex_RdTmp && lanes[atom->Iex.RdTmp.tmp].value ? &lanes[atom->Iex.RdTmp.tmp]
                                                                      : NULL;
}

static Bool adjacent(struct lane *lanes, const IRExpr *low, const IRExpr *high)
{
    const struct lane *lane = lane_of(lanes, low);
    return lane && lane->next && lane->next == lane_of(lanes, high);
}

/* Whether `high` does to the next lane what `low` does to its own. */
static Bool continues(struct lane *lanes, const struct lane *low, const struct lane *high)
{
    const IRExpr *a = low->value, *b = high->value;
    if (low->next || low->size != high->size || (low->index + 1) * low->size == 16 ||
        a->tag != b->tag)
        return False;
    if (a->tag == Iex_Get)
        return a->Iex.Get.offset + low->size == b->Iex.Get.offset;
    if (is_negation(a))
        return adjacent(lanes, a->Iex.Unop.arg, b->Iex.Unop.arg);
    if (is_fma(a)) {
        const IRQop *x = a->Iex.Qop.details, *y = b->Iex.Qop.details;
        return adjacent(lanes, x->arg2, y->arg2) && adjacent(lanes, x->arg3, y->arg3) &&
               adjacent(lanes, x->arg4, y->arg4);
    }
    /* An instruction loads its lanes in order. */
    return True;
}

/* Returns the instruction's latest lane. */
static struct lane *define(struct lane *lanes, struct lane *latest, IRTemp temporary, IRExpr *value,
                           IRType type)
{
    if ((type != Ity_F32 && type != Ity_F64) ||
        !(value->tag == Iex_Get || value->tag == Iex_Load || is_negation(value) || is_fma(value)))
        return latest;
    struct lane *lane = &lanes[temporary];
    *lane = (struct lane){.value = value, .first = lane, .earlier = latest};
    lane->size = sizeofIRType(type);
    for (struct lane *low = latest; low; low = low->earlier) {
        if (continues(lanes, low, lane)) {
            low->next = lane;
            lane->first = low->first;
            lane->index = low->index + 1;
            break;
        }
    }
    lane->first->found++;
    return lane;
}

/* The lane that a statement writes to a register, if it is the result of arithmetic. */
static struct lane *result_written(struct lane *lanes, const IRStmt *statement)
{
    struct lane *lane = statement->tag == Ist_Put ? lane_of(lanes, statement->Ist.Put.data) : NULL;
    return lane && (is_fma(lane->value) || is_negation(lane->value)) ? lane : NULL;
}

static void find_lanes(const IRSB *in, struct lane *lanes)
{
    struct lane *latest = NULL;
    for (Int i = 0; i < in->stmts_used; i++) {
        const IRStmt *statement = in->stmts[i];
        struct lane *result = result_written(lanes, statement);
        if (statement->tag == Ist_IMark)
            latest = NULL;
        else if (result)
            result->first->written++;
        else if (statement->tag == Ist_WrTmp)
            latest = define(lanes, latest, statement->Ist.WrTmp.tmp, statement->Ist.WrTmp.data,
                            typeOfIRTemp(in->tyenv, statement->Ist.WrTmp.tmp));
    }
}

static Bool is_whole(const struct lane *lane)
{
    return lane->first->found * lane->size == 16;
}

static IRExpr *unary(IRSB *out, IROp operation, IRExpr *operand)
{
    return bind(out, IRExpr_Unop(operation, operand));
}

/* The vector that `atom` is the first lane of. With `alone`, only that lane counts. */
static IRExpr *operand(IRSB *out, struct lane *lanes, IRExpr *atom, Bool alone)
{
    const struct lane *lane = lane_of(lanes, atom);
    if (!alone)
        return lane->vector;
    if (typeOfIRExpr(out->tyenv, atom) == Ity_F64)
        return unary(out, Iop_64UtoV128, unary(out, Iop_ReinterpF64asI64, atom));
    return unary(out, Iop_32UtoV128, unary(out, Iop_ReinterpF32asI32, atom));
}

static IRExpr *multiply_add(IRSB *out, struct lane *lanes, const struct lane *lane)
{
    const IRQop *fma = lane->value->Iex.Qop.details;
    Bool alone = !is_whole(lane), wide = lane->size == 8;
    IRExpr *a = operand(out, lanes, fma->arg2, alone), *b = operand(out, lanes, fma->arg3, alone);
    IRExpr *c = operand(out, lanes, fma->arg4, alone);
    IRExpr *product = bind(out, IRExpr_Triop(wide ? Iop_Mul64Fx2 : Iop_Mul32Fx4, fma->arg1, a, b));
    return bind(out, IRExpr_Triop(wide ? Iop_Add64Fx2 : Iop_Add32Fx4, fma->arg1, product, c));
}

static IRExpr *whole_vector(IRSB *out, struct lane *lanes, const struct lane *first)
{
    IRExpr *value = first->value;
    if (value->tag == Iex_Get)
        return bind(out, IRExpr_Get(value->Iex.Get.offset, Ity_V128));
    if (value->tag == Iex_Load)
        return bind(out, IRExpr_Load(Iend_LE, Ity_V128, value->Iex.Load.addr));
    if (is_fma(value))
        return multiply_add(out, lanes, first);
    ULong signs = first->size == 8 ? 1ULL << 63 : 1ULL << 63 | 1ULL << 31;
    IRExpr *mask = bind(out, IRExpr_Binop(Iop_64HLtoV128, word(signs), word(signs)));
    IRExpr *positive = operand(out, lanes, value->Iex.Unop.arg, False);
    return bind(out, IRExpr_Binop(Iop_XorV128, positive, mask));
}

static IRExpr *extract(IRSB *out, IRExpr *vector, Int index, Int size)
{
    IRExpr *half = unary(out, index * size < 8 ? Iop_V128to64 : Iop_V128HIto64, vector);
    if (size == 8)
        return IRExpr_Unop(Iop_ReinterpI64asF64, half);
    return IRExpr_Unop(Iop_ReinterpI32asF32,
                       unary(out, index % 2 ? Iop_64HIto32 : Iop_64to32, half));
}

/* Every lane stays defined. Valgrind then removes those that nothing uses. */
static IRStmt *rewrite(IRSB *out, struct lane *lanes, IRStmt *statement)
{
    const struct lane *result = result_written(lanes, statement);
    if (result && is_whole(result) && result->first->written == result->first->found) {
        Int offset = statement->Ist.Put.offset - result->index * result->size;
        return result->next ? IRStmt_NoOp() : IRStmt_Put(offset, result->first->vector);
    }
    if (statement->tag != Ist_WrTmp || !lanes[statement->Ist.WrTmp.tmp].value)
        return statement;
    IRTemp temporary = statement->Ist.WrTmp.tmp;
    struct lane *lane = &lanes[temporary];
    if (is_whole(lane) && lane->index == 0)
        lane->vector = whole_vector(out, lanes, lane);
    if (!is_fma(lane->value))
        return statement;
    if (is_whole(lane))
        return IRStmt_WrTmp(temporary, extract(out, lane->first->vector, lane->index, lane->size));
    return IRStmt_WrTmp(temporary, extract(out, multiply_add(out, lanes, lane), 0, lane->size));
}

IRSB *lower_fma(IRSB *in)
{
    Bool any = False;
    for (Int i = 0; i < in->stmts_used; i++)
        any |= in->stmts[i]->tag == Ist_WrTmp && is_fma(in->stmts[i]->Ist.WrTmp.data);
    if (!any)
        return in;
    struct lane *lanes = VG_(calloc)("teesched.lanes", in->tyenv->types_used, sizeof(*lanes));
    find_lanes(in, lanes);
    IRSB *out = deepCopyIRSBExceptStmts(in);
    for (Int i = 0; i < in->stmts_used; i++)
        addStmtToIRSB(out, rewrite(out, lanes, in->stmts[i]));
    VG_(free)(lanes);
    return out;
}
