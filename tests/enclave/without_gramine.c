/* Runs the shim on Linux itself, for machines without Gramine. It loads ./shim as Gramine would,
 * and offers Gramine's entry point, behind which are the kernel's own system calls. */
#include <asm/prctl.h>
#include <elf.h>
#include <err.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ENTRY_SLOT = 3, SHIM_BYTES = 1 << 20 };

void entry(void);

/* rcx is the return address. A new thread finds it on its own stack, and a signal's return must not
 * move the stack. Each execve starts this program again. */
__asm__(".text\n"
        "entry:\n"
        "    cmp $15, %eax\n"
        "    je 2f\n"
        "    cmp $60, %eax\n"
        "    je 2f\n"
        "    cmp $59, %eax\n"
        "    jne 1f\n"
        "    lea this_program(%rip), %rdi\n"
        "1:  lea -128(%rsp), %rsp\n"
        "    push %rcx\n"
        "    cmp $56, %eax\n"
        "    jne 2f\n"
        "    test %rsi, %rsi\n"
        "    jz 2f\n"
        "    mov %rcx, -8(%rsi)\n"
        "    syscall\n"
        "    test %rax, %rax\n"
        "    jnz 3f\n"
        "    jmp *-8(%rsp)\n"
        "2:  syscall\n"
        "3:  pop %rcx\n"
        "    lea 128(%rsp), %rsp\n"
        "    jmp *%rcx\n"
        "this_program:\n"
        "    .asciz \"/proc/self/exe\"\n");

int main(int argc, char **argv)
{
    static void (*table[ENTRY_SLOT + 1])(void) = {[ENTRY_SLOT] = entry};
    Elf64_Ehdr header;
    int fd = open("shim", O_RDONLY);
    char *base = mmap(NULL, SHIM_BYTES, PROT_READ | PROT_WRITE | PROT_EXEC,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (argc < 0 || base == MAP_FAILED || pread(fd, &header, sizeof header, 0) != sizeof header)
        err(1, "shim");
    for (int index = 0; index < header.e_phnum; index++) {
        Elf64_Phdr part;
        if (pread(fd, &part, sizeof part, (off_t)(header.e_phoff + index * sizeof part)) < 0 ||
            (part.p_type == PT_LOAD &&
             pread(fd, base + part.p_vaddr, part.p_filesz, (off_t)part.p_offset) < 0))
            err(1, "shim");
    }
    close(fd);
    syscall(SYS_arch_prctl, ARCH_SET_GS, table);
    __asm__ volatile("mov %0, %%rsp; jmp *%1"
                     :
                     : "r"(argv - 1), "r"(base + header.e_entry)
                     : "memory");
}
