/* Preloaded into QEMU, so that it uses devices which its user may not open.
 *
 * The privileged hook opens /dev/kvm and /dev/sev, but QEMU cannot be given a descriptor for the
 * second (target/i386/sev.c calls open() itself), nor for the first before version 9.0. So a
 * variable TEESCHED_FD_<n>=<path> says that opening <path> duplicates descriptor <n>. A path cannot
 * be in the name: where `qemu.binary` is a script, its shell would drop the variable.
 */
#undef _FORTIFY_SOURCE
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define PREFIX "TEESCHED_FD_"

extern char **environ;

static int open_or_duplicate(const char *path, int flags, mode_t mode)
{
    for (char **variable = environ; variable != NULL && *variable != NULL; variable++) {
        if (strncmp(*variable, PREFIX, strlen(PREFIX)) == 0) {
            char *rest = NULL;
            const long held = strtol(*variable + strlen(PREFIX), &rest, 10);

            if (*rest == '=' && strcmp(rest + 1, path) == 0) {
                return fcntl((int)held, F_DUPFD_CLOEXEC, 0);
            }
        }
    }
    return openat(AT_FDCWD, path, flags, mode);
}

int open(const char *file, int oflag, ...)
{
    va_list rest;

    va_start(rest, oflag);
    const int creates = (oflag & O_CREAT) != 0 || (oflag & O_TMPFILE) == O_TMPFILE;
    const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return open_or_duplicate(file, oflag, mode);
}

/* What a fortified caller uses when its flags are not constant. */
static int open_fortified(const char *path, int flags)
{
    return open_or_duplicate(path, flags, 0);
}

int open64(const char *file, int oflag, ...) __attribute__((alias("open")));
int open_2(const char *path, int flags) __asm__("__open_2")
    __attribute__((alias("open_fortified")));
int open64_2(const char *path, int flags) __asm__("__open64_2")
    __attribute__((alias("open_fortified")));
