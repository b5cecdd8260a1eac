/* Reading and writing the bytes of an SSE or AVX instruction. */
#include "vector.h"

enum { VEX2 = 0xC5, VEX3 = 0xC4, REX = 0x40, ESCAPE = 0x0F, ESCAPE2 = 0x38, ESCAPE3 = 0x3A };
/* The bits of REX. */
enum { REX_B = 1, REX_R = 4, REX_W = 8 };

/* Segments and the size of an address. Valgrind has applied these to the operand already. */
static Bool is_about_address(UChar byte)
{
    return (byte & 0xE7) == 0x26 || byte == 0x64 || byte == 0x65 || byte == 0x67;
}

/* Reads up to the opcode, and returns the bits of REX. */
static UInt read_prefixes(const UChar **next, struct encoding *encoding)
{
    const UChar *at = *next;
    UInt rex = 0;
    for (; is_about_address(*at) || *at == 0x66 || *at == 0xF2 || *at == 0xF3; at++)
        if (!is_about_address(*at) && (*at != 0x66 || !encoding->prefix))
            encoding->prefix = *at;
    if (*at == VEX2 || *at == VEX3) {
        Bool is_long = *at++ == VEX3;
        rex = ~(UInt)*at >> 5 & (is_long ? REX_R | REX_B : REX_R);
        encoding->map = is_long ? *at++ & 0x1F : 1;
        encoding->prefix = *at++ & (is_long ? 0xFF : 0x7F);
        encoding->is_avx = True;
        encoding->is_256_bits = encoding->prefix >> 2 & 1;
    } else {
        rex = (*at & 0xF0) == REX ? *at++ : 0;
        if (*at == ESCAPE) {
            encoding->map = at[1] == ESCAPE2 ? 2 : at[1] == ESCAPE3 ? 3 : 1;
            at += encoding->map == 1 ? 1 : 2;
        }
    }
    *next = at;
    return rex;
}

/* Of the scale, index and displacement that follow ModRM. */
static Int address_length(const UChar *modrm)
{
    Int mod = *modrm >> 6, base = *modrm & 7;
    if (mod == MOD_REGISTER)
        return 0;
    Int scaled = base == 4;
    if (scaled)
        base = modrm[1] & 7;
    return scaled + (mod == 1 ? 1 : mod == 2 || base == 5 ? 4 : 0);
}

Bool decode(Addr address, UInt length, struct encoding *encoding)
{
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): Valgrind has just read the instruction there. */
    const UChar *at = (const UChar *)address, *end = at + length;
    *encoding = (struct encoding){0};
    UInt rex = read_prefixes(&at, encoding);
    if (encoding->map == 0 || end - at < 2)
        return False;
    encoding->opcode = *at++;
    encoding->w = (rex & REX_W) != 0;
    encoding->mod = *at >> 6;
    encoding->reg = (*at >> 3 & 7) | (rex & REX_R ? 8 : 0);
    encoding->rm = (*at & 7) | (rex & REX_B ? 8 : 0);
    at += 1 + address_length(at);
    encoding->has_immediate = at < end;
    if (encoding->has_immediate)
        encoding->immediate = *at++;
    return at == end;
}

UChar *encode(UChar *to, const struct encoding *encoding)
{
    UInt rex = (encoding->reg & 8 ? REX_R : 0) | (encoding->rm & 8 ? REX_B : 0);
    if (encoding->is_avx) {
        *to++ = VEX3;
        *to++ = (~rex & 7) << 5 | encoding->map;
        *to++ = encoding->prefix;
    } else {
        if (encoding->prefix)
            *to++ = encoding->prefix;
        *to++ = REX | rex | (encoding->w ? REX_W : 0);
        *to++ = ESCAPE;
        if (encoding->map > 1)
            *to++ = encoding->map == 2 ? ESCAPE2 : ESCAPE3;
    }
    *to++ = encoding->opcode;
    *to++ = encoding->mod << 6 | (encoding->reg & 7) << 3 | (encoding->rm & 7);
    if (encoding->has_immediate)
        *to++ = encoding->immediate;
    return to;
}

UChar *result_field(struct encoding *encoding)
{
    /* MOVD, MOVQ and the extractions of SSE4.1. */
    return encoding->map == 3 || encoding->opcode == 0x7E ? &encoding->rm : &encoding->reg;
}
