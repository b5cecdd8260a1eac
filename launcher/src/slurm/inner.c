/* Preloaded into the srun and the slurmd of a guest. It stands first in LD_PRELOAD, and takes
 * itself out before any task inherits that.
 */
#include <errno.h>
#include <grp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

static atomic_int lost;

/* slurmd calls this for sbcast, which only root may. It has the owner's groups already. */
int setgroups(size_t n, const gid_t *groups)
{
    (void)n;
    (void)groups;
    return 0;
}

/* By itself, srun drops the output that it cannot write, and exits 0. */
ssize_t write(int fd, const void *buf, size_t n)
{
    const struct iovec all = {.iov_base = (void *)buf, .iov_len = n};
    const ssize_t done = writev(fd, &all, 1);

    if (done < 0 && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG || errno == EIO)) {
        lost = errno;
    }
    return done;
}

static void report(int status, void *unused)
{
    (void)unused;
    if (lost != 0) {
        (void)fprintf(stderr, "teesched: some of the step's output was lost: %s\n", strerror(lost));
        (void)fflush(NULL);
        _exit(status != 0 ? status : EXIT_FAILURE);
    }
}

__attribute__((constructor)) static void start(void)
{
    const char *all = getenv("LD_PRELOAD");
    const char *others = all != NULL ? strchr(all, ':') : NULL;

    (void)(others != NULL ? setenv("LD_PRELOAD", others + 1, 1) : unsetenv("LD_PRELOAD"));
    (void)on_exit(report, NULL);
}
