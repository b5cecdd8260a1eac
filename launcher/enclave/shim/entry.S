/* The ways into and out of the shim. */

/* Gramine's entry for programs that know of it: as `syscall`, but with the return address in rcx. */
#define GRAMINE_ENTRY *%gs:24
#define PASS -5000
#define SYS_EXIT 60
#define RED_ZONE 128
/* The fields of struct Call that follow the registers. */
#define C_FIELDS 40

    .text
    .globl _start
_start:
    mov %rsp, %rdi
    call start
    xor %edx, %edx
    jmp *%rax

/* Trampolines jump here. The registers are those of a `syscall`, and rcx is where to return. */
    .globl system_call_entry
    .hidden system_call_entry
system_call_entry:
    /* A thread may have freed its stack before it ends. */
    cmp $SYS_EXIT, %eax
    je 1f
    mov %rsp, %r11
    lea -(RED_ZONE + C_FIELDS)(%rsp), %rsp
    push %rcx
    push %r11
    push %r9
    push %r8
    push %r10
    push %rdx
    push %rsi
    push %rdi
    push %rax
    mov %rsp, %rdi
    push %rbp
    mov %rsp, %rbp
    and $-16, %rsp
    call intercept
    leave
    mov %rax, %r11
    pop %rax
    pop %rdi
    pop %rsi
    pop %rdx
    pop %r10
    pop %r8
    pop %r9
    mov 8(%rsp), %rcx
    pop %rsp
    cmp $PASS, %r11
    je 1f
    mov %r11, %rax
    jmp *%rcx
1:  jmp GRAMINE_ENTRY

    .globl gramine_call
    .hidden gramine_call
gramine_call:
    mov %rdi, %rax
    mov %rsi, %rdi
    mov %rdx, %rsi
    mov %rcx, %rdx
    mov %r8, %r10
    mov %r9, %r8
    mov 8(%rsp), %r9
    lea 1f(%rip), %rcx
    jmp GRAMINE_ENTRY
1:  ret

    .globl call_on_stack
    .hidden call_on_stack
call_on_stack:
    push %rbp
    mov %rsp, %rbp
    mov %rdx, %rsp
    call *%rsi
    leave
    ret

    .globl memcpy
    .hidden memcpy
memcpy:
    mov %rdi, %rax
    mov %rdx, %rcx
    rep movsb
    ret

    .globl memset
    .hidden memset
memset:
    mov %rdi, %r8
    mov %esi, %eax
    mov %rdx, %rcx
    rep stosb
    mov %r8, %rax
    ret

    .section .note.GNU-stack, "", @progbits
