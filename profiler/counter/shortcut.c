/* A shortcut for returns, and for calls through a table of a library's functions.
 *
 * Valgrind looks up where each of these goes, in one place for the whole program, so the CPU often
 * predicts it wrongly. Most go to the same address every time. A block is translated just before
 * its first run, so that address can be read then, and gets a direct jump. */
#include "counter.h"

#include <libvex_guest_offsets.h>
#include <pub_tool_aspacemgr.h>
#include <pub_tool_machine.h>
#include <pub_tool_vki.h>

/* The value of a temporary that is set before statement `*end`. Moves `*end` to there. */
static const IRExpr *definition(const IRSB *block, const IRExpr *atom, Int *end)
{
    while (atom->tag == Iex_RdTmp && *end > 0) {
        const IRStmt *statement = block->stmts[--*end];
        if (statement->tag == Ist_WrTmp && statement->Ist.WrTmp.tmp == atom->Iex.RdTmp.tmp)
            return statement->Ist.WrTmp.data;
    }
    return atom;
}

/* Where the block is about to load its destination from, if that is a fixed address or on the
 * stack. Otherwise zero. */
static Addr find_source(const IRSB *block, ThreadId thread)
{
    Int end = block->stmts_used;
    const IRExpr *value = definition(block, block->next, &end);
    if (value->tag != Iex_Load)
        return 0;
    Addr distance = 0;
    value = definition(block, value->Iex.Load.addr, &end);
    while (value->tag == Iex_Binop && value->Iex.Binop.op == Iop_Add64 &&
           value->Iex.Binop.arg2->tag == Iex_Const) {
        distance += value->Iex.Binop.arg2->Iex.Const.con->Ico.U64;
        value = definition(block, value->Iex.Binop.arg1, &end);
    }
    if (value->tag == Iex_Get && value->Iex.Get.offset == OFFSET_amd64_RSP)
        return VG_(get_SP)(thread) + distance;
    return value->tag == Iex_Const ? value->Iex.Const.con->Ico.U64 + distance : 0;
}

void add_shortcut(IRSB *block, ThreadId thread)
{
    if (block->jumpkind != Ijk_Ret && block->jumpkind != Ijk_Boring && block->jumpkind != Ijk_Call)
        return;
    Addr source = find_source(block, thread);
    if (!source || !VG_(am_is_valid_for_client)(source, sizeof(Addr), VKI_PROT_READ))
        return;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is the program's, and can be read. */
    Addr likely = *(const Addr *)source;
    IRExpr *is_likely = bind(block, IRExpr_Binop(Iop_CmpEQ64, block->next, word(likely)));
    addStmtToIRSB(block, IRStmt_Exit(is_likely, Ijk_Boring, IRConst_U64(likely), block->offsIP));
}
