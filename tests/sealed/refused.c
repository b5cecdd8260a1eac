// Meets the refusal that its first argument names, at the file that its second names.
// It exits with 0 if all went as described.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static const long HUGE_BYTES = 9L << 30;

static void leave(int number)
{
    _exit(number != SIGBUS);
}

static void resume(int number, siginfo_t *info, void *context)
{
    (void)number;
    (void)info;
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_RAX] = -ENOSPC;
}

int main(int count, char **words)
{
    if (count != 3) {
        return 2;
    }
    const char *mode = words[1];
    int file = open(words[2], O_RDWR | O_CREAT, 0644);
    if (strcmp(mode, "probe") == 0) {
        return fallocate(file, 0, 0, HUGE_BYTES) == 0 || errno != ENOSPC || unlink(words[2]);
    }
    if (strcmp(mode, "sigreturn") == 0) {
        struct sigaction action = {.sa_sigaction = resume, .sa_flags = SA_SIGINFO};
        sigaction(SIGUSR1, &action, NULL);
        return syscall(SYS_kill, getpid(), SIGUSR1) != -1 || errno != ENOSPC;
    }
    volatile char *bytes = mmap(NULL, HUGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (strcmp(mode, "edit") == 0) {
        // On tmpfs, the read maps the page, so the write is not seen.
        bytes[0] = (char)(bytes[0] - 'a' + 'A');
        return 0;
    }
    // "truncated" leaves the file empty, and "fill" gives it a size that has no room.
    (void)signal(SIGBUS, leave);
    if (unlink(words[2]) || (strcmp(mode, "fill") == 0 && ftruncate(file, HUGE_BYTES))) {
        return 1;
    }
    for (long at = 0; at < HUGE_BYTES; at += 4096) {
        bytes[at] = 1;
    }
    return 1;
}
