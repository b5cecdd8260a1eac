/* Requests that find, list, make and remove names. */
#include "fs.h"

#include <dirent.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <sys/fsuid.h>
#include <unistd.h>

/* Long enough for another client that polls to find the name missing. */
enum { BETWEEN_RENAMES_US = 20000 };

void reply_result(fuse_req_t request, long result)
{
    fuse_reply_err(request, result < 0 ? errno : 0);
}

void begin_creating(fuse_req_t request)
{
    const struct fuse_ctx *caller = fuse_req_ctx(request);
    round_trip();
    unshare(CLONE_FS);
    umask(caller->umask);
    setfsgid(caller->gid);
    setfsuid(caller->uid);
}

void end_creating(void)
{
    setfsuid(0);
    setfsgid(0);
    umask(0);
}

static void reply_node(fuse_req_t request, const struct node *node)
{
    if (node) {
        struct fuse_entry_param entry = entry_of(node);
        fuse_reply_entry(request, &entry);
    } else {
        reply_result(request, -1);
    }
}

static void reply_made(fuse_req_t request, int result, const struct node *parent, const char *name)
{
    end_creating();
    reply_node(request, result == 0 ? child_of(parent, name) : NULL);
}

static void on_lookup(fuse_req_t request, fuse_ino_t folder, const char *name)
{
    const struct node *parent = fresh_node(request, folder);
    if (!parent)
        return;
    round_trip();
    const struct node *node = child_of(parent, name);
    if (node)
        wait_if_slow(request, node, "lookup");
    reply_node(request, node);
}

static void on_mknod(fuse_req_t request, fuse_ino_t folder, const char *name, mode_t mode,
                     dev_t device)
{
    const struct node *parent = fresh_node(request, folder);
    if (!parent)
        return;
    begin_creating(request);
    reply_made(request, mknodat(parent->fd, name, mode, device), parent, name);
}

static void on_mkdir(fuse_req_t request, fuse_ino_t folder, const char *name, mode_t mode)
{
    const struct node *parent = fresh_node(request, folder);
    if (!parent)
        return;
    begin_creating(request);
    reply_made(request, mkdirat(parent->fd, name, mode), parent, name);
}

static void on_symlink(fuse_req_t request, const char *target, fuse_ino_t folder, const char *name)
{
    const struct node *parent = fresh_node(request, folder);
    if (!parent)
        return;
    begin_creating(request);
    reply_made(request, symlinkat(target, parent->fd, name), parent, name);
}

static void on_link(fuse_req_t request, fuse_ino_t id, fuse_ino_t folder, const char *name)
{
    struct node *node = fresh_node(request, id);
    if (!node || !fresh_node(request, folder))
        return;
    round_trip();
    int result = linkat(node->fd, "", node_of(folder)->fd, name, AT_EMPTY_PATH);
    if (result == 0)
        node->removed_here = false;
    reply_node(request, result == 0 ? node : NULL);
}

/* Call it before this client takes a name from the file. */
static void note_removal(struct node *node)
{
    struct stat status = entry_of(node).attr;
    node->removed_here = S_ISDIR(status.st_mode) || status.st_nlink == 1;
}

static void remove_name(fuse_req_t request, fuse_ino_t folder, const char *name, int flags)
{
    const struct node *parent = fresh_node(request, folder);
    if (!parent)
        return;
    round_trip();
    struct node *node = child_of(parent, name);
    if (node)
        wait_if_slow(request, node, "unlink");
    int result = node ? set_aside_if_held(node, parent, name) : -1;
    if (result == 0) {
        note_removal(node);
        result = unlinkat(parent->fd, name, flags);
        if (result != 0)
            node->removed_here = false;
    }
    reply_result(request, result);
}

static void on_unlink(fuse_req_t request, fuse_ino_t folder, const char *name)
{
    remove_name(request, folder, name, 0);
}

static void on_rmdir(fuse_req_t request, fuse_ino_t folder, const char *name)
{
    remove_released();
    remove_name(request, folder, name, AT_REMOVEDIR);
}

static void on_rename(fuse_req_t request, fuse_ino_t from, const char *old, fuse_ino_t to,
                      const char *new, unsigned flags)
{
    if (flags) {
        fuse_reply_err(request, EINVAL);
        return;
    }
    if (!fresh_node(request, from) || !fresh_node(request, to))
        return;
    round_trip();
    struct node *target = child_of(node_of(to), new);
    int result = target ? set_aside_if_held(target, node_of(to), new) : 0;
    if (result > 0) {
        usleep(BETWEEN_RENAMES_US);
        round_trip();
    } else if (result == 0 && target) {
        note_removal(target);
    }
    if (result >= 0)
        result = renameat(node_of(from)->fd, old, node_of(to)->fd, new);
    if (result < 0 && target)
        target->removed_here = false;
    reply_result(request, result);
}

static void on_opendir(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    remove_released();
    int fd = open(node->link, O_RDONLY | O_DIRECTORY);
    file->fh = fd;
    if (fd < 0)
        reply_result(request, fd);
    else
        fuse_reply_open(request, file);
}

static void on_readdir(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    const struct node *parent = fresh_node(request, id);
    if (!parent)
        return;
    round_trip();
    _Alignas(struct dirent64) char found[4096];
    char reply[sizeof found];
    size_t used = 0, room = size < sizeof reply ? size : sizeof reply;
    lseek((int)file->fh, offset, SEEK_SET);
    ssize_t length = getdents64((int)file->fh, found, sizeof found);
    for (ssize_t at = 0; at < length;) {
        const struct dirent64 *name = (const struct dirent64 *)(found + at);
        at += name->d_reclen;
        const struct node *node = child_of(parent, name->d_name);
        struct stat status = {.st_ino = node ? node->number : name->d_ino,
                              .st_mode = DTTOIF(name->d_type)};
        size_t needed = fuse_add_direntry(request, reply + used, room - used, name->d_name, &status,
                                          name->d_off);
        if (needed > room - used)
            break;
        used += needed;
    }
    if (length < 0)
        reply_result(request, length);
    else
        fuse_reply_buf(request, reply, used);
}

void add_name_operations(struct fuse_lowlevel_ops *operations)
{
    operations->lookup = on_lookup;
    operations->mknod = on_mknod;
    operations->mkdir = on_mkdir;
    operations->symlink = on_symlink;
    operations->link = on_link;
    operations->unlink = on_unlink;
    operations->rmdir = on_rmdir;
    operations->rename = on_rename;
    operations->opendir = on_opendir;
    operations->readdir = on_readdir;
}
