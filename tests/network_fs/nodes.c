/* Which files there are, their inode numbers, and which of them are stale. */
#include "fs.h"

#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_NODES = 1 << 18 };
/* The default of `acregmin` in nfs(5). */
static const double CACHE_SECONDS = 3;

static struct node nodes[MAX_NODES];
static _Atomic fuse_ino_t last;
static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static struct timespec mounted_at;

void start_nodes(void)
{
    clock_gettime(CLOCK_REALTIME_COARSE, &mounted_at);
    if (!adopt(open(settings.backing, O_PATH | O_DIRECTORY)))
        err(1, "%s", settings.backing);
}

fuse_ino_t last_id(void)
{
    return last;
}

struct node *node_of(fuse_ino_t id)
{
    return &nodes[id];
}

static bool is_stale(const struct node *node, struct stat *status)
{
    return fstat(node->fd, status) == 0 && status->st_nlink == 0 && !node->removed_here;
}

struct node *fresh_node(fuse_req_t request, fuse_ino_t id)
{
    struct stat status;
    if (!is_stale(&nodes[id], &status))
        return &nodes[id];
    fuse_reply_err(request, ESTALE);
    return NULL;
}

static void read_link(const char *link, char path[PATH_MAX])
{
    ssize_t length = readlink(link, path, PATH_MAX - 1);
    path[length < 0 ? 0 : length] = '\0';
}

void path_of(const struct node *node, char path[PATH_MAX])
{
    read_link(node->link, path);
}

static bool is_older(const struct statx *file, struct timespec time)
{
    struct statx_timestamp born = file->stx_mask & STATX_BTIME ? file->stx_btime : file->stx_ctime;
    return born.tv_sec == time.tv_sec ? born.tv_nsec < time.tv_nsec : born.tv_sec < time.tv_sec;
}

/* The number of a file that another client removed before this one was made, or 0. */
static ino_t inherit_number(const struct statx *file)
{
    if (is_older(file, mounted_at))
        return 0;
    for (struct node *old = &nodes[last]; old > nodes; old--) {
        struct stat status;
        if (!old->has_heir && is_stale(old, &status) && !is_older(file, status.st_ctim)) {
            old->has_heir = true;
            return old->number;
        }
    }
    return 0;
}

/* With `number` 0, a new node gets a number of its own or a removed file's. */
static struct node *adopt_as(int fd, ino_t number)
{
    struct statx file;
    if (fd < 0 || statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &file) != 0)
        return NULL;
    pthread_mutex_lock(&adding);
    struct node *node = &nodes[last];
    while (node > nodes && node->backing_number != file.stx_ino)
        node--;
    if (node > nodes) {
        close(fd);
    } else {
        if (last + 1 == MAX_NODES)
            errx(1, "more than %d files", MAX_NODES);
        node = &nodes[last + 1];
        node->id = last + 1;
        node->fd = fd;
        snprintf(node->link, sizeof node->link, "/proc/self/fd/%d", fd);
        node->backing_number = file.stx_ino;
        number = number ? number : inherit_number(&file);
        node->number = number ? number : node->id;
        last++;
    }
    pthread_mutex_unlock(&adding);
    return node;
}

/* For a file under snap/, the number of its namesake under live/. Otherwise 0. */
static ino_t live_number(int fd)
{
    char link[32], path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    read_link(link, path);
    size_t top = strlen(settings.backing);
    if (strlen(path) < top || strncmp(path + top, "/snap/", strlen("/snap/")) != 0)
        return 0;
    for (size_t at = 0; at < strlen("/live"); at++)
        path[top + at] = "/live"[at];
    const struct node *live = adopt_as(open(path, O_PATH | O_NOFOLLOW), 0);
    return live ? live->number : 0;
}

struct node *adopt(int fd)
{
    return fd < 0 ? NULL : adopt_as(fd, live_number(fd));
}

struct node *child_of(const struct node *parent, const char *name)
{
    return adopt(openat(parent->fd, name, O_PATH | O_NOFOLLOW));
}

struct fuse_entry_param entry_of(const struct node *node)
{
    double lifetime = settings.latency_ms ? CACHE_SECONDS : 0;
    struct fuse_entry_param entry = {
        .ino = node->id, .attr_timeout = lifetime, .entry_timeout = lifetime};
    fstat(node->fd, &entry.attr);
    entry.attr.st_ino = node->number;
    return entry;
}
