/* Choosing the instructions that stubs run, and putting marks in their place.
 *
 * What an instruction reads and writes is taken from Valgrind's own translation of it. A stub can
 * run one that touches nothing but vector registers and one operand. */
#include "vector.h"

enum { MAX_ACCESSES = 4 };

struct instruction {
    /* Its statements, from the IMark to the one that sets the next instruction's address. */
    IRStmt **first, **last;
    struct encoding encoding;
    union effects effects;
    /* It does something that no stub can. */
    Bool is_unfit;
    Bool uses_temporary, loaded_lane;
    /* How often it reads another register, the last of those, and the one that it writes. */
    Int other_reads, other_read, other_written;
    /* Its accesses, all at constant distances from `address`. */
    struct {
        IREffect effect;
        IRExpr *address;
    } accesses[MAX_ACCESSES];
    Int access_count;
    IRTemp address;
    IRStmt *address_definition;
};

void instruction_mark(void)
{
}

void access_mark(void)
{
}

static UShort vector_bit(Int offset)
{
    return 1U << (offset - STATE(YMM0)) / VECTOR_BYTES;
}

static Int general_register(Int number)
{
    return STATE(RAX) + number * (Int)sizeof(ULong);
}

static void scan_access(struct instruction *it, IREffect effect, IRExpr *address, IRType type)
{
    const IRExpr *base = address;
    if (base->tag == Iex_Binop && base->Iex.Binop.op == Iop_Add64 &&
        base->Iex.Binop.arg2->tag == Iex_Const)
        base = base->Iex.Binop.arg1;
    if (base->tag != Iex_RdTmp || it->access_count == MAX_ACCESSES ||
        (it->access_count > 0 && base->Iex.RdTmp.tmp != it->address)) {
        it->is_unfit = True;
        return;
    }
    it->address = base->Iex.RdTmp.tmp;
    /* Valgrind splits some vector loads into one for each lane. */
    Bool is_lane = effect == Ifx_Read && (type == Ity_F32 || type == Ity_F64);
    if (!(is_lane && it->loaded_lane)) {
        it->accesses[it->access_count].effect = effect;
        it->accesses[it->access_count++].address = address;
    }
    it->loaded_lane = is_lane;
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the translation of one instruction. */
static void scan_value(struct instruction *it, const IRExpr *value)
{
    switch (value->tag) {
    case Iex_Const:
        break;
    case Iex_RdTmp:
        it->uses_temporary = True;
        break;
    case Iex_Get:
        if (is_vector_register(value->Iex.Get.offset)) {
            it->effects.reads |= vector_bit(value->Iex.Get.offset);
        } else if (value->Iex.Get.offset != STATE(SSEROUND)) {
            it->other_reads++;
            it->other_read = value->Iex.Get.offset;
        }
        break;
    case Iex_Load:
        scan_access(it, Ifx_Read, value->Iex.Load.addr, value->Iex.Load.ty);
        break;
    case Iex_Unop:
        scan_value(it, value->Iex.Unop.arg);
        break;
    case Iex_Binop:
        scan_value(it, value->Iex.Binop.arg1);
        scan_value(it, value->Iex.Binop.arg2);
        break;
    case Iex_Triop:
        scan_value(it, value->Iex.Triop.details->arg1);
        scan_value(it, value->Iex.Triop.details->arg2);
        scan_value(it, value->Iex.Triop.details->arg3);
        break;
    case Iex_Qop:
        scan_value(it, value->Iex.Qop.details->arg1);
        scan_value(it, value->Iex.Qop.details->arg2);
        scan_value(it, value->Iex.Qop.details->arg3);
        scan_value(it, value->Iex.Qop.details->arg4);
        break;
    case Iex_ITE:
        scan_value(it, value->Iex.ITE.cond);
        scan_value(it, value->Iex.ITE.iftrue);
        scan_value(it, value->Iex.ITE.iffalse);
        break;
    case Iex_CCall:
        for (IRExpr **argument = value->Iex.CCall.args; *argument; argument++)
            scan_value(it, *argument);
        break;
    default:
        it->is_unfit = True;
    }
}

static void scan_statement(struct instruction *it, const IRTypeEnv *types, const IRStmt *statement)
{
    switch (statement->tag) {
    case Ist_WrTmp:
        scan_value(it, statement->Ist.WrTmp.data);
        break;
    case Ist_Put:
        scan_value(it, statement->Ist.Put.data);
        if (is_vector_register(statement->Ist.Put.offset)) {
            it->effects.writes |= vector_bit(statement->Ist.Put.offset);
        } else {
            it->is_unfit |= it->effects.has_result;
            it->effects.has_result = True;
            it->other_written = statement->Ist.Put.offset;
        }
        break;
    case Ist_Store:
        scan_value(it, statement->Ist.Store.data);
        scan_access(it, Ifx_Write, statement->Ist.Store.addr,
                    typeOfIRExpr(types, statement->Ist.Store.data));
        break;
    case Ist_Exit:
        /* The CPU checks an operand's alignment itself. */
        it->is_unfit |= statement->Ist.Exit.jk != Ijk_SigSEGV;
        break;
    default:
        it->is_unfit = True;
    }
}

/* Whether one statement computes the address, and no other reads a general register. */
static Bool find_address(struct instruction *it)
{
    for (IRStmt **statement = it->first; statement < it->last; statement++) {
        if ((*statement)->tag == Ist_WrTmp && (*statement)->Ist.WrTmp.tmp == it->address) {
            struct instruction part = {0};
            scan_value(&part, (*statement)->Ist.WrTmp.data);
            it->address_definition = *statement;
            return !part.uses_temporary && !part.effects.reads &&
                   part.other_reads == it->other_reads;
        }
    }
    return False;
}

/* Describes the instruction whose IMark is at `first`, and returns whether a stub can run it. */
static Bool examine(struct instruction *it, const IRSB *block, Int first)
{
    Int last = first;
    while (last + 1 < block->stmts_used && block->stmts[last + 1]->tag != Ist_IMark)
        last++;
    *it = (struct instruction){.first = &block->stmts[first], .last = &block->stmts[last]};
    const IRStmt *start = *it->first, *end = *it->last;
    if (start->tag != Ist_IMark || start->Ist.IMark.len == 0 || end->tag != Ist_Put ||
        end->Ist.Put.offset != STATE(RIP) ||
        !decode(start->Ist.IMark.addr, start->Ist.IMark.len, &it->encoding))
        return False;
    for (Int i = first + 1; i < last; i++)
        scan_statement(it, block->tyenv, block->stmts[i]);
    if (it->is_unfit || !(it->effects.reads | it->effects.writes))
        return False;
    it->effects.has_operand = it->access_count > 0 || it->other_reads > 0;
    if (it->encoding.mod != MOD_REGISTER)
        return it->access_count > 0 && !it->effects.has_result && find_address(it);
    if (it->effects.has_result)
        return !it->effects.has_operand &&
               it->other_written == general_register(*result_field(&it->encoding));
    return !it->effects.has_operand || (it->access_count == 0 && it->other_reads == 1 &&
                                        it->other_read == general_register(it->encoding.rm));
}

/* Valgrind does well enough with SSE's moves and integers. Where a block has only those, it keeps
 * them, and instrument.c can follow a chain of loads through them. */
static Bool is_slow(const struct encoding *encoding)
{
    UChar opcode = encoding->opcode;
    if (encoding->is_avx)
        return True;
    if (encoding->map == 3)
        /* Rounding and dot products. */
        return (opcode & 0xFC) == 0x08 || (opcode & 0xFE) == 0x40;
    /* Scalar loads, conversions, roots, arithmetic and comparisons. */
    return encoding->map == 1 &&
           ((opcode == 0x10 && encoding->prefix >= 0xF2) || opcode == 0x2A || opcode == 0x2C ||
            opcode == 0x2D || opcode == 0xE6 || (opcode >= 0x51 && opcode <= 0x53) ||
            (opcode & 0xF8) == 0x58 || (opcode & 0xFE) == 0x7C || opcode == 0xD0 || opcode == 0xC2);
}

static void mark_accesses(IRSB *out, const struct instruction *it)
{
    for (Int i = 0; i < it->access_count; i++) {
        IRDirty *access = unsafeIRDirty_0_N(0, "access_mark", access_mark, mkIRExprVec_0());
        access->mFx = it->accesses[i].effect;
        access->mAddr = it->accesses[i].address;
        access->mSize = 1;
        addStmtToIRSB(out, IRStmt_Dirty(access));
    }
}

/* Declaring these on the instruction's mark would make the optimiser forget every register. */
static void mark_changes(IRSB *out, const struct instruction *it)
{
    for (Int at = STATE(YMM0); is_vector_register(at); at += HALF_BYTES)
        if (it->effects.writes & vector_bit(at))
            addStmtToIRSB(out, IRStmt_Put(at, IRExpr_Binop(Iop_64HLto128, word(0), word(0))));
}

static void mark(IRSB *out, const struct instruction *it)
{
    IRExpr *operand = word(0);
    addStmtToIRSB(out, *it->first);
    if (it->address_definition) {
        addStmtToIRSB(out, it->address_definition);
        operand = IRExpr_RdTmp(it->address);
    } else if (it->effects.has_operand) {
        operand = IRExpr_Get(it->other_read, Ity_I64);
    }
    IRDirty *call = unsafeIRDirty_0_N(0, "instruction_mark", instruction_mark,
                                      mkIRExprVec_2(word(it->effects.packed), operand));
    addStmtToIRSB(out, IRStmt_Dirty(call));
    if (it->effects.has_result) {
        call->tmp = newIRTemp(out->tyenv, Ity_I64);
        addStmtToIRSB(out, IRStmt_Put(it->other_written, IRExpr_RdTmp(call->tmp)));
    }
    mark_accesses(out, it);
    mark_changes(out, it);
    addStmtToIRSB(out, *it->last);
}

static Bool has_slow_instruction(const IRSB *block)
{
    struct instruction it;
    for (Int i = 0; i < block->stmts_used; i += (Int)(it.last - it.first) + 1)
        if (examine(&it, block, i) && is_slow(&it.encoding))
            return True;
    return False;
}

static IRSB *mark_vectors(IRSB *in)
{
    if (!has_slow_instruction(in))
        return in;
    IRSB *out = deepCopyIRSBExceptStmts(in);
    struct instruction it;
    for (Int i = 0; i < in->stmts_used; i += (Int)(it.last - it.first) + 1) {
        if (examine(&it, in, i))
            mark(out, &it);
        else
            for (IRStmt **statement = it.first; statement <= it.last; statement++)
                addStmtToIRSB(out, *statement);
    }
    return out;
}

/* A tool is shown a block only after the optimiser has merged its instructions. The linker's
 * --wrap puts this function before the optimiser's first step. */
IRSB *first_step(IRSB *block) __asm__("__real_do_minimal_initial_iropt_BB");
IRSB *before_first_step(IRSB *block) __asm__("__wrap_do_minimal_initial_iropt_BB");

IRSB *before_first_step(IRSB *block)
{
    return first_step(mark_vectors(block));
}
