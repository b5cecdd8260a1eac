/* Adding the counting code to a block of the program.
 *
 * As in Cachegrind, an instruction that changes memory in place is one load.
 *
 * With speculative store bypass disabled, a load waits for the address of every earlier store. So
 * the loads that those addresses come from, as in `count[key[i]]++`, happen one after another.
 * The length of that chain is the count of *serial* loads. It is followed within each block. */
#include "counter.h"
#include "record.h"

#include <pub_tool_mallocfree.h>

struct block {
    IRSB *out;
    struct recorder recorder;
    /* `pending` on entry. */
    IRExpr *entered;
    ULong instructions, accesses, stores, serial_loads;
    /* For each temporary: the length of the chain of loads that it waits for. */
    ULong *loaded;
    /* The current instruction's last load. */
    IRExpr *load_address;
};

static void call(struct block *block, IRExpr *guard, const HChar *name, void *function,
                 IRExpr **arguments)
{
    IRDirty *dirty = ordered_call(name, function, arguments);
    if (guard)
        dirty->guard = guard;
    addStmtToIRSB(block->out, IRStmt_Dirty(dirty));
}

static IRExpr *load_pending(IRSB *out)
{
    return bind(out, IRExpr_Load(Iend_LE, Ity_I64, word((Addr)&pending)));
}

static void enter(struct block *block, const IRSB *in)
{
    IRSB *out = block->out;
    IRExpr *marks = bind(out, IRExpr_Binop(Iop_And64, load_pending(out), word(PENDING_FULL)));
    IRExpr *full = bind(out, IRExpr_Binop(Iop_CmpNE64, marks, word(0)));
    call(block, full, "trace_drain", trace_drain, mkIRExprVec_0());
    block->entered = load_pending(out);
    IRExpr *cursor = bind(out, IRExpr_Binop(Iop_And64, block->entered, word(sizeof(trace) - 1)));
    record_begin(&block->recorder, in, out, cursor);
}

/* Comes before each exit, whether it is taken or not. */
static void save(struct block *block)
{
    record_flush(&block->recorder);
    ULong sum = block->recorder.length * sizeof(Addr) << PENDING_TRACE_BYTES |
                block->accesses << PENDING_ACCESSES | block->stores << PENDING_STORES |
                block->serial_loads << PENDING_SERIAL_LOADS |
                block->instructions << PENDING_INSTRUCTIONS;
    IRExpr *total = bind(block->out, IRExpr_Binop(Iop_Add64, block->entered, word(sum)));
    addStmtToIRSB(block->out, IRStmt_Store(Iend_LE, word((Addr)&pending), total));
}

static void record(struct block *block, IRExpr *address, IRExpr *guard)
{
    block->accesses++;
    record_access(&block->recorder, address, guard);
}

static ULong later(ULong a, ULong b)
{
    return a > b ? a : b;
}

static ULong loaded(const struct block *block, const IRExpr *atom)
{
    return atom->tag == Iex_RdTmp ? block->loaded[atom->Iex.RdTmp.tmp] : 0;
}

static ULong chain_of(const struct block *block, const IRExpr *value)
{
    switch (value->tag) {
    case Iex_Load:
        return later(loaded(block, value->Iex.Load.addr), block->serial_loads) + 1;
    case Iex_Unop:
        return loaded(block, value->Iex.Unop.arg);
    case Iex_Binop:
        return later(loaded(block, value->Iex.Binop.arg1), loaded(block, value->Iex.Binop.arg2));
    case Iex_ITE:
        return later(loaded(block, value->Iex.ITE.iftrue), loaded(block, value->Iex.ITE.iffalse));
    default:
        return loaded(block, value);
    }
}

static void note_load(struct block *block, IRExpr *address)
{
    record(block, address, NULL);
    block->load_address = address;
}

static void note_store(struct block *block, IRExpr *address, IRExpr *guard)
{
    block->serial_loads = later(loaded(block, address), block->serial_loads);
    if (!block->load_address || !eqIRAtom(block->load_address, address)) {
        block->stores++;
        record(block, address, guard);
    }
}

static void note(struct block *block, IRStmt *statement)
{
    switch (statement->tag) {
    case Ist_IMark:
        block->instructions++;
        block->load_address = NULL;
        break;
    case Ist_WrTmp: {
        IRExpr *value = statement->Ist.WrTmp.data;
        block->loaded[statement->Ist.WrTmp.tmp] = chain_of(block, value);
        record_definition(&block->recorder, statement->Ist.WrTmp.tmp, value);
        if (value->tag == Iex_Load)
            note_load(block, value->Iex.Load.addr);
        break;
    }
    case Ist_LoadG:
        record(block, statement->Ist.LoadG.details->addr, statement->Ist.LoadG.details->guard);
        break;
    case Ist_Store:
        note_store(block, statement->Ist.Store.addr, NULL);
        break;
    case Ist_StoreG:
        note_store(block, statement->Ist.StoreG.details->addr,
                   statement->Ist.StoreG.details->guard);
        break;
    case Ist_CAS:
        note_load(block, statement->Ist.CAS.details->addr);
        note_store(block, statement->Ist.CAS.details->addr, NULL);
        break;
    case Ist_Dirty: {
        IRDirty *dirty = statement->Ist.Dirty.details;
        if (dirty->mFx == Ifx_Write)
            note_store(block, dirty->mAddr, NULL);
        else if (dirty->mFx != Ifx_None)
            note_load(block, dirty->mAddr);
        break;
    }
    case Ist_Exit:
        save(block);
        break;
    default:
        break;
    }
}

IRSB *instrument(IRSB *in)
{
    struct block block = {
        .out = deepCopyIRSBExceptStmts(in),
        .loaded = VG_(calloc)("teesched.loaded", in->tyenv->types_used + 1, sizeof(ULong)),
    };
    Int next = 0;
    /* What comes before the first instruction is Valgrind's own. */
    while (next < in->stmts_used && in->stmts[next]->tag != Ist_IMark)
        addStmtToIRSB(block.out, in->stmts[next++]);
    enter(&block, in);
    for (; next < in->stmts_used; next++) {
        note(&block, in->stmts[next]);
        addStmtToIRSB(block.out, in->stmts[next]);
    }
    save(&block);
    if (in->jumpkind == Ijk_NoDecode)
        call(&block, NULL, "trace_send", trace_send, mkIRExprVec_1(word(EVENT_UNDECODABLE)));
    record_end(&block.recorder);
    VG_(free)(block.loaded);
    return block.out;
}
