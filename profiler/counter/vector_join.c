/* Turning each row of marked instructions into one call of a stub. */
#include "vector.h"

struct row {
    IRSB *out;
    Bool is_open;
    struct stub stub;
    IRExpr *operands[STUB_OPERANDS];
    /* The latest statement that sets the program counter. It waits until after the call. */
    IRStmt *progress;
};

static Bool names(const IRStmt *statement, void (*mark)(void))
{
    return statement->tag == Ist_Dirty && statement->Ist.Dirty.details->cee->addr == mark;
}

static void close_row(struct row *row, IRTemp result)
{
    if (!row->is_open)
        return;
    IRExpr **arguments = LibVEX_Alloc((row->stub.operands + 1) * sizeof(IRExpr *));
    for (Int i = 0; i < row->stub.operands; i++)
        arguments[i] = row->operands[i];
    arguments[row->stub.operands] = NULL;
    IRDirty *call = ordered_call("stub", stub_finish(&row->stub), arguments);
    call->tmp = result;
    call->nFxState = 1;
    call->fxState[0].fx = Ifx_Modify;
    call->fxState[0].offset = STATE(YMM0);
    call->fxState[0].size = VECTORS * VECTOR_BYTES;
    call->fxState[0].nRepeats = call->fxState[0].repeatLen = 0;
    addStmtToIRSB(row->out, IRStmt_Dirty(call));
    if (row->progress)
        addStmtToIRSB(row->out, row->progress);
    row->is_open = False;
    row->progress = NULL;
}

static void extend_row(struct row *row, const IRStmt *start, const IRDirty *mark)
{
    union effects effects = {.packed = mark->args[0]->Iex.Const.con->Ico.U64};
    if (row->is_open &&
        (stub_is_full(&row->stub) || (effects.has_operand && row->stub.operands == STUB_OPERANDS)))
        close_row(row, IRTemp_INVALID);
    if (!row->is_open)
        stub_begin(&row->stub);
    row->is_open = True;
    if (effects.has_operand)
        row->operands[row->stub.operands] = mark->args[1];
    stub_add(&row->stub, start->Ist.IMark.addr, start->Ist.IMark.len, effects);
    if (effects.has_result)
        close_row(row, mark->tmp);
}

/* Whether it makes no difference if the statement comes before the row's instructions. */
static Bool is_independent(const IRStmt *statement)
{
    if (statement->tag != Ist_WrTmp)
        return statement->tag == Ist_NoOp || statement->tag == Ist_IMark;
    const IRExpr *value = statement->Ist.WrTmp.data;
    return value->tag != Iex_Load &&
           !(value->tag == Iex_Get && is_vector_register(value->Iex.Get.offset));
}

IRSB *join_vectors(IRSB *in)
{
    static struct row row;
    row.out = deepCopyIRSBExceptStmts(in);
    const IRStmt *start = NULL;
    /* After a mark, the instruction's statements are only the counting code. */
    Bool is_marked = False;
    for (Int i = 0; i < in->stmts_used; i++) {
        IRStmt *statement = in->stmts[i];
        Bool is_put = statement->tag == Ist_Put;
        if (statement->tag == Ist_IMark) {
            start = statement;
            is_marked = False;
        }
        if (start && names(statement, instruction_mark)) {
            extend_row(&row, start, statement->Ist.Dirty.details);
            is_marked = True;
        } else if (is_put && row.is_open && statement->Ist.Put.offset == STATE(RIP)) {
            row.progress = statement;
        } else if (!names(statement, access_mark) &&
                   !(is_put && typeOfIRExpr(in->tyenv, statement->Ist.Put.data) == CHANGE_MARK)) {
            if (!is_marked && !is_independent(statement))
                close_row(&row, IRTemp_INVALID);
            addStmtToIRSB(row.out, statement);
        }
    }
    close_row(&row, IRTemp_INVALID);
    return row.out;
}
