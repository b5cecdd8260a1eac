/* Making the machine code of a stub.
 *
 * Valgrind's code keeps the program's registers in memory at %rbp, and expects a call to spoil
 * every vector register. So an instruction runs on the registers that it names. Each result is
 * saved at once, so that a fault finds the program's state as it would be natively. */
#include "vector.h"

#include <pub_tool_deduppoolalloc.h>
#include <pub_tool_libcbase.h>
#include <pub_tool_mallocfree.h>

enum { RAX = 0, RBP = 5, MOD_DISPLACED = 2, MOVUPS_LOAD = 0x10, MOVUPS_STORE = 0x11 };
/* More than one instruction adds, with its moves and the stub's end. */
enum { MARGIN_BYTES = 256, POOL_BYTES = 1 << 18 };
/* The registers of a function's arguments. */
static const UChar OPERAND_REGISTERS[STUB_OPERANDS] = {7, 6, 2, 1, 8, 9};

#define BYTES_OF(offset) (offset) & 0xFF, (offset) >> 8, 0, 0

/* Valgrind only notes the program's rounding mode. If that is not the usual one, the stub sets it
 * for as long as it runs. */
/* clang-format off */
static const UChar OPENING[] = {
    0x8B, 0x85, BYTES_OF(STATE(SSEROUND)),    /* unusual: mov mode(%rbp), %eax */
    0xC1, 0xE0, 13,                           /*          shl $13, %eax        */
    0x0D, 0x80, 0x1F, 0, 0,                   /*          or $0x1F80, %eax     */
    0x50,                                     /*          push %rax            */
    0x0F, 0xAE, 0x14, 0x24,                   /*          ldmxcsr (%rsp)       */
    0xE8, 22, 0, 0, 0,                        /*          call body            */
    0xC7, 0x04, 0x24, 0x80, 0x1F, 0, 0,       /*          movl $0x1F80, (%rsp) */
    0x0F, 0xAE, 0x14, 0x24,                   /*          ldmxcsr (%rsp)       */
    0x59,                                     /*          pop %rcx             */
    0xC3,                                     /*          ret                  */
    0x80, 0xBD, BYTES_OF(STATE(SSEROUND)), 0, /* entry:   cmpb $0, mode(%rbp)  */
    0x75, (UChar)-46,                         /*          jne unusual          */
};                                            /* body:                         */
/* clang-format on */
enum { ENTRY = sizeof(OPENING) - 9 };

static void add_bytes(struct stub *stub, const void *bytes, Int count)
{
    VG_(memcpy)(stub->code + stub->length, bytes, count);
    stub->length += count;
}

static void add_instruction(struct stub *stub, const struct encoding *encoding)
{
    stub->length = (Int)(encode(stub->code + stub->length, encoding) - stub->code);
}

/* Some CPUs are slow to change between SSE and AVX, so a move is of its instruction's kind. */
static void add_move(struct stub *stub, UChar opcode, Int vector, Int bytes, Bool is_avx)
{
    struct encoding move = {.is_avx = is_avx, .map = 1, .opcode = opcode, .mod = MOD_DISPLACED};
    move.reg = vector;
    move.rm = RBP;
    if (is_avx)
        move.prefix = bytes == VECTOR_BYTES ? 0x7C : 0x78;
    Int offset = STATE(YMM0) + vector * VECTOR_BYTES;
    add_instruction(stub, &move);
    add_bytes(stub, &offset, sizeof(offset));
    if (stub->held[vector] < bytes)
        stub->held[vector] = bytes;
}

static void add_program_counter(struct stub *stub, Addr address)
{
    static const UChar to_rax[] = {0x48, 0xB8};
    static const UChar to_state[] = {0x48, 0x89, 0x85, BYTES_OF(STATE(RIP))};
    add_bytes(stub, to_rax, sizeof(to_rax));
    add_bytes(stub, &address, sizeof(address));
    add_bytes(stub, to_state, sizeof(to_state));
}

void stub_begin(struct stub *stub)
{
    stub->length = stub->operands = 0;
    stub->used_256_bits = False;
    VG_(memset)(stub->held, 0, sizeof(stub->held));
    add_bytes(stub, OPENING, sizeof(OPENING));
}

Bool stub_is_full(const struct stub *stub)
{
    return stub->length > STUB_BYTES - MARGIN_BYTES;
}

void stub_add(struct stub *stub, Addr address, UInt length, union effects effects)
{
    struct encoding encoding;
    decode(address, length, &encoding);
    Bool is_avx = encoding.is_avx;
    /* SSE may write part of a register and keep the rest. AVX writes all of it. */
    UInt needed = effects.reads | (is_avx ? 0 : effects.writes);
    Int width = encoding.is_256_bits ? VECTOR_BYTES : HALF_BYTES;
    for (Int vector = 0; vector < VECTORS; vector++)
        if (needed >> vector & 1 && stub->held[vector] < width)
            add_move(stub, MOVUPS_LOAD, vector, width, is_avx);
    if (encoding.mod != MOD_REGISTER) {
        add_program_counter(stub, address);
        encoding.mod = MOD_POINTER;
    }
    if (effects.has_operand)
        encoding.rm = OPERAND_REGISTERS[stub->operands++];
    if (effects.has_result)
        *result_field(&encoding) = RAX;
    add_instruction(stub, &encoding);
    for (Int vector = 0; vector < VECTORS; vector++)
        if (effects.writes >> vector & 1)
            add_move(stub, MOVUPS_STORE, vector, is_avx ? VECTOR_BYTES : HALF_BYTES, is_avx);
    stub->used_256_bits |= encoding.is_256_bits;
}

void *stub_finish(struct stub *stub)
{
    static const UChar vzeroupper[] = {0xC5, 0xF8, 0x77}, ret[] = {0xC3};
    /* Valgrind's heap is executable. A block that is translated again gets the same stubs. */
    static DedupPoolAlloc *pool;
    if (!pool)
        pool = VG_(newDedupPA)(POOL_BYTES, 8, VG_(malloc), "teesched.stubs", VG_(free));
    if (stub->used_256_bits)
        add_bytes(stub, vzeroupper, sizeof(vzeroupper));
    add_bytes(stub, ret, sizeof(ret));
    return (UChar *)VG_(allocEltDedupPA)(pool, stub->length, stub->code) + ENTRY;
}
