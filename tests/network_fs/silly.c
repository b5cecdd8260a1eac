/* NFS's "silly rename": a file that loses its name while it is in use gets a hidden one.
 *
 * FUSE hears nothing of O_PATH descriptors, and of a close only some time later. So the users of a
 * file are found in /proc. A mapping that outlives its descriptor does not count. */
#include "fs.h"

#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* AT_HANDLE_FID, of Linux 6.5: a handle that only tells files apart, which every mount gives. */
enum { ONLY_TO_COMPARE = 0x200 };

/* FUSE's file handle starts with the two halves of the node id, and costs no request. */
static fuse_ino_t id_behind(const char *link)
{
    union {
        struct file_handle head;
        uint32_t words[5];
    } handle = {.head.handle_bytes = 3 * sizeof(uint32_t)};
    int mount, flags = AT_SYMLINK_FOLLOW | (settings.has_handles ? 0 : ONLY_TO_COMPARE);
    if (name_to_handle_at(AT_FDCWD, link, &handle.head, &mount, flags) != 0)
        return 0;
    return (fuse_ino_t)handle.words[2] << 32 | handle.words[3];
}

static bool is_held(const struct node *node)
{
    glob_t links = {0};
    bool held = false;
    ssize_t top = (ssize_t)strlen(settings.mount);
    glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &links);
    for (size_t at = 0; at < links.gl_pathc && !held; at++) {
        char path[PATH_MAX];
        held = readlink(links.gl_pathv[at], path, sizeof path) > top && path[top] == '/' &&
               memcmp(path, settings.mount, top) == 0 && id_behind(links.gl_pathv[at]) == node->id;
    }
    globfree(&links);
    return held;
}

int set_aside_if_held(struct node *node, const struct node *parent, const char *name)
{
    if (S_ISDIR(entry_of(node).attr.st_mode) || !is_held(node))
        return 0;
    if (node->is_set_aside && strncmp(name, ".nfs", strlen(".nfs")) == 0) {
        errno = EBUSY;
        return -1;
    }
    /* The hidden name that it already has keeps it alive. */
    if (node->is_set_aside)
        return 0;
    char hidden[32], path[PATH_MAX];
    snprintf(hidden, sizeof hidden, ".nfs%016lx", (unsigned long)node->id);
    if (renameat(parent->fd, name, parent->fd, hidden) != 0)
        return -1;
    node->hidden_in = parent;
    node->is_set_aside = true;
    path_of(parent, path);
    dprintf(STDOUT_FILENO, "%s/%s%c", path, name, '\0');
    return 1;
}

void remove_released(void)
{
    static pthread_mutex_t removing = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&removing);
    for (fuse_ino_t id = FUSE_ROOT_ID; id <= last_id(); id++) {
        struct node *node = node_of(id);
        if (node->is_set_aside && !is_held(node)) {
            char hidden[32];
            snprintf(hidden, sizeof hidden, ".nfs%016lx", (unsigned long)id);
            node->removed_here = true;
            unlinkat(node->hidden_in->fd, hidden, 0);
            node->is_set_aside = false;
        }
    }
    pthread_mutex_unlock(&removing);
}
