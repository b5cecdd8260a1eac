/* Reads lines of machine code in hexadecimal, and runs each on the same registers and memory.
 * Prints a hash of what it leaves, or the name of its signal. The argument is the rounding mode.
 *
 * A line's memory is DATA_DISTANCE bytes after its code. %rbx and %rdi point there, and %r10 is 8.
 */
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

enum { SLOT_BYTES = 128, DATA_DISTANCE = 1 << 24 };
#define EACH_VECTOR ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"

static struct {
    uint32_t vectors[16 * 8];
    uint64_t general[5];
    uint32_t memory[SLOT_BYTES / 4];
} state;
static sigjmp_buf escape;

static void leave(int signal)
{
    siglongjmp(escape, signal);
}

/* Floats and doubles of both signs near 1, whose products need every bit. */
static void fill(uint32_t *words, size_t count, uint64_t seed)
{
    for (size_t i = 0; i < count; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        words[i] = ((uint32_t)(seed >> 32) & 0x801FFFFF) + 0x3FF00000;
    }
}

static void run(const unsigned char *code, void *data)
{
    register uint64_t r9 __asm__("r9") = 0x1122334455667788, r10 __asm__("r10") = 8;
    register uint64_t r11 __asm__("r11") = 0x89ABCDEF01234567;
    uint64_t rax = 5, rcx = 0xFEDCBA9876543211, rdx = 7;
    __asm__ volatile(
        ".irp n,0,1,2,3,4,5,6,7\nmovq \\n*8(%[vectors]), %%mm\\n\n.endr\n" EACH_VECTOR
        "vmovups \\n*32(%[vectors]), %%ymm\\n\n.endr\n"
        "sub $128, %%rsp; call *%[code]; add $128, %%rsp; emms\n" EACH_VECTOR
        "vmovups %%ymm\\n, \\n*32(%[vectors])\n.endr\nvzeroupper"
        : "+a"(rax), "+c"(rcx), "+d"(rdx), "+r"(r9), "+r"(r11)
        : [vectors] "S"(state.vectors), [code] "r"(code), "b"(data), "D"(data), "r"(r10)
        : "memory", "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8",
          "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
    const uint64_t general[] = {rax, rcx, rdx, r9, r11};
    memcpy(state.general, general, sizeof general);
}

static void report(unsigned char *code, unsigned rounding)
{
    int signal = sigsetjmp(escape, 1);
    if (signal) {
        puts(signal == SIGILL ? "SIGILL" : "SIGSEGV");
        return;
    }
    void *data = code + DATA_DISTANCE;
    fill(state.vectors, sizeof state.vectors / 4, 1);
    fill(data, SLOT_BYTES / 4, 2);
    _MM_SET_ROUNDING_MODE(rounding << 13);
    run(code, data);
    memcpy(state.memory, data, SLOT_BYTES);
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof state; i++)
        hash = (hash ^ ((unsigned char *)&state)[i]) * 1099511628211U;
    printf("%016lx\n", hash);
}

int main(int count, char **words)
{
    unsigned char *code = mmap(NULL, 2UL * DATA_DISTANCE, PROT_READ | PROT_WRITE | PROT_EXEC,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (count != 2 || code == MAP_FAILED)
        return 2;
    signal(SIGILL, leave);
    signal(SIGSEGV, leave);
    for (char line[2 * SLOT_BYTES]; fgets(line, sizeof line, stdin); code += SLOT_BYTES) {
        size_t length = strlen(line) / 2;
        for (size_t i = 0; i < length; i++)
            code[i] = strtoul((char[]){line[2 * i], line[2 * i + 1], 0}, NULL, 16);
        code[length] = 0xC3;
        report(code, strtoul(words[1], NULL, 10));
    }
    return 0;
}
