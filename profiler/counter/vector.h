/* Running the program's vector and floating-point instructions on the CPU itself.
 *
 * Valgrind takes them apart into lanes and emulates many in software, up to hundreds of times as
 * slowly. So vector_mark.c puts marks in their place before Valgrind optimises a block. After
 * that, vector_join.c turns each row of marks into one call of a stub, which vector_stub.c makes
 * from the instructions' own bytes. */
#ifndef TEESCHED_VECTOR_H
#define TEESCHED_VECTOR_H

#include "counter.h"

#include <libvex_guest_amd64.h>

/* Where Valgrind keeps the program's registers. */
#define STATE(field) ((Int)offsetof(VexGuestAMD64State, guest_##field))
enum { VECTORS = 16, VECTOR_BYTES = 32, HALF_BYTES = 16 };

static inline Bool is_vector_register(Int offset)
{
    return offset >= STATE(YMM0) && offset < STATE(YMM0) + VECTORS * VECTOR_BYTES;
}

/* vector_encoding.c */

/* An SSE or AVX instruction, in the terms of Intel's manual, volume 2, chapter 2. */
struct encoding {
    Bool is_avx, is_256_bits;
    /* The legacy prefix that is part of the opcode, or zero. For AVX, the last byte of VEX. */
    UChar prefix;
    /* 1 for 0F, 2 for 0F 38 and 3 for 0F 3A. */
    UChar map;
    UChar opcode, mod, w;
    /* From 0 to 15. */
    UChar reg, rm;
    Bool has_immediate;
    UChar immediate;
};
enum { MOD_POINTER = 0, MOD_REGISTER = 3 };

/* Returns whether the bytes have the form of such an instruction. */
Bool decode(Addr address, UInt length, struct encoding *encoding);
/* Writes all but a displacement, and returns the end. */
UChar *encode(UChar *to, const struct encoding *encoding);
/* The field that names the general register, in an instruction that writes one. */
UChar *result_field(struct encoding *encoding);

/* vector_mark.c */

/* What an instruction does to registers. */
union effects {
    struct {
        /* A bit for each vector register. */
        UShort reads, writes;
        /* Whether it takes an address or a general register, and whether it sets such a register.
         */
        Bool has_operand, has_result;
    };
    ULong packed;
};

/* The functions that marks name. They are never called. An instruction's mark has its effects and
 * its operand as arguments. The marks of its accesses follow, for instrument.c to count. */
void instruction_mark(void);
void access_mark(void);
/* A write of this type only tells the optimiser that half of a vector register has changed. */
#define CHANGE_MARK Ity_I128

/* vector_stub.c */

enum { STUB_OPERANDS = 6, STUB_BYTES = 2048 };

/* A function that takes its instructions' operands, and returns the result of the last one. */
struct stub {
    UChar code[STUB_BYTES];
    Int length, operands;
    /* How many bytes of each of the program's vector registers the CPU's own holds. */
    UChar held[VECTORS];
    Bool used_256_bits;
};

void stub_begin(struct stub *stub);
Bool stub_is_full(const struct stub *stub);
void stub_add(struct stub *stub, Addr address, UInt length, union effects effects);
/* Returns the entry of a copy that lasts as long as the process. */
void *stub_finish(struct stub *stub);

#endif
