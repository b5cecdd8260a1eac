/* Mounts the file system, and unmounts it on SIGTERM or when its parent ends.
 *
 * usage: network-fs BACKING MOUNT LATENCY_MS handles|no-handles */
#include "fs.h"

#include <err.h>
#include <linux/fuse.h>
#include <linux/securebits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

enum { THREADS = 256, BACKGROUND_REQUESTS = 128 };
/* FUSE_NO_EXPORT_SUPPORT, of Linux 6.8, among the second word of flags. */
enum { NO_HANDLES = 1 << (38 - 32) };

struct settings settings;

static void on_init(void *unused, struct fuse_conn_info *connection)
{
    (void)unused;
    connection->want |= FUSE_CAP_POSIX_ACL | FUSE_CAP_DONT_MASK;
    connection->want &= ~FUSE_CAP_HANDLE_KILLPRIV;
    connection->max_background = connection->congestion_threshold = BACKGROUND_REQUESTS;
}

/* libfuse 3.14 does not know FUSE_TMPFILE, which is laid out as FUSE_CREATE is. */
static ssize_t receive(int fd, void *bytes, size_t size, void *unused)
{
    (void)unused;
    struct fuse_in_header *header = bytes;
    ssize_t length = read(fd, bytes, size);
    if (length > 0 && header->opcode == FUSE_TMPFILE)
        header->opcode = FUSE_CREATE;
    return length;
}

/* Nor does it pass these flags on in its first reply, which is to FUSE_INIT. */
static ssize_t transmit(int fd, struct iovec *parts, int count, void *unused)
{
    (void)unused;
    static atomic_bool has_replied;
    if (!atomic_exchange(&has_replied, true) && count == 2) {
        struct fuse_init_out *offer = parts[1].iov_base;
        offer->flags |= FUSE_PARALLEL_DIROPS | FUSE_INIT_EXT;
        offer->flags2 |= settings.has_handles ? 0 : NO_HANDLES;
    }
    return writev(fd, parts, count);
}

static void *serve(void *session)
{
    struct fuse_loop_config *threads = fuse_loop_cfg_create();
    fuse_loop_cfg_set_max_threads(threads, THREADS);
    fuse_session_loop_mt(session, threads);
    kill(getpid(), SIGTERM);
    return NULL;
}

static struct fuse_session *mount_session(char *program)
{
    struct fuse_lowlevel_ops operations = {.init = on_init};
    add_name_operations(&operations);
    add_content_operations(&operations);
    add_attribute_operations(&operations);
    char *words[] = {program, "-oallow_other,default_permissions"};
    struct fuse_args options = FUSE_ARGS_INIT(2, words);
    struct fuse_session *session = fuse_session_new(&options, &operations, sizeof operations, NULL);
    const struct fuse_custom_io io = {.read = receive, .writev = transmit};
    if (!session || fuse_session_mount(session, settings.mount) != 0 ||
        fuse_session_custom_io(session, &io, fuse_session_fd(session)) != 0)
        errx(1, "cannot mount %s", settings.mount);
    return session;
}

int main(int argc, char **argv)
{
    if (argc != 5)
        errx(2, "usage: network-fs BACKING MOUNT LATENCY_MS handles|no-handles");
    settings = (struct settings){.backing = argv[1],
                                 .mount = argv[2],
                                 .latency_ms = strtoul(argv[3], NULL, 10),
                                 .has_handles = strcmp(argv[4], "handles") == 0};
    sigset_t endings;
    sigemptyset(&endings);
    sigaddset(&endings, SIGTERM);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGHUP);
    sigprocmask(SIG_BLOCK, &endings, NULL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    /* It stays root in all but name while it makes a user's file. */
    if (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) != 0)
        err(1, "only root can run this");
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);

    start_nodes();
    pthread_t server;
    if (pthread_create(&server, NULL, serve, mount_session(argv[0])) == 0) {
        const struct timespec pause = {.tv_nsec = 500000000};
        while (sigtimedwait(&endings, NULL, &pause) < 0)
            remove_released();
    }
    /* Whoever still waits for an answer gets an error once this process has gone. */
    _exit(umount2(settings.mount, MNT_DETACH) != 0);
}
