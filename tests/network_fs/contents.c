/* Requests on open files. The kernel keeps the locks, as under NFS's `local_lock=all`. */
#include "fs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DESCRIPTORS = 1 << 20 };

/* By descriptor: how many of its file's failed writes it has reported, or came too late for. */
static atomic_uint reported[MAX_DESCRIPTORS];

static int backing_flags(const struct fuse_file_info *file)
{
    /* The client chooses where an append goes. */
    return file->flags & (O_ACCMODE | O_TRUNC);
}

static void keep_open(const struct node *node, int fd, struct fuse_file_info *file)
{
    file->fh = fd;
    reported[fd % MAX_DESCRIPTORS] = node->failed_writes;
}

static void on_open(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    wait_if_slow(request, node, "open");
    int fd = open(node->link, backing_flags(file));
    if (fd < 0) {
        reply_result(request, fd);
        return;
    }
    keep_open(node, fd, file);
    fuse_reply_open(request, file);
}

/* The name "/" stands for O_TMPFILE. */
static void on_create(fuse_req_t request, fuse_ino_t folder, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
    const struct node *parent = fresh_node(request, folder);
    if (!parent)
        return;
    bool is_unnamed = strcmp(name, "/") == 0;
    int flags = backing_flags(file) | (is_unnamed ? O_TMPFILE : O_CREAT | O_EXCL);
    begin_creating(request);
    int fd = openat(parent->fd, is_unnamed ? "." : name, flags, mode);
    end_creating();
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    struct node *node = fd < 0 ? NULL : adopt(open(link, O_PATH));
    if (!node) {
        /* On ESTALE the kernel looks again, and checks the permissions of what it finds. */
        fuse_reply_err(request, errno == EEXIST && !(file->flags & O_EXCL) ? ESTALE : errno);
        return;
    }
    node->removed_here = is_unnamed;
    keep_open(node, fd, file);
    struct fuse_entry_param entry = entry_of(node);
    /* The kernel takes one link from an unnamed file. */
    entry.attr.st_nlink = 1;
    fuse_reply_create(request, &entry, file);
}

static void on_read(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                    struct fuse_file_info *file)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    wait_if_slow(request, node, "read");
    char *bytes = malloc(size);
    ssize_t length = bytes ? pread((int)file->fh, bytes, size, offset) : -1;
    if (length < 0)
        reply_result(request, length);
    else
        fuse_reply_buf(request, bytes, length);
    free(bytes);
}

static void on_write(fuse_req_t request, fuse_ino_t id, const char *bytes, size_t size,
                     off_t offset, struct fuse_file_info *file)
{
    struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    wait_if_slow(request, node, "write");
    char path[PATH_MAX];
    path_of(node, path);
    bool is_full = strncmp(basename(path), "full", strlen("full")) == 0;
    node->failed_writes += is_full;
    ssize_t length = is_full ? (ssize_t)size : pwrite((int)file->fh, bytes, size, offset);
    if (length < 0)
        reply_result(request, length);
    else
        fuse_reply_write(request, length);
}

/* As on NFS, each file that is open for writing reports a failure once. */
static void reply_saved(fuse_req_t request, fuse_ino_t id, const struct fuse_file_info *file)
{
    unsigned failed = node_of(id)->failed_writes;
    bool writes = (fcntl((int)file->fh, F_GETFL) & O_ACCMODE) != O_RDONLY;
    bool is_news = atomic_exchange(&reported[file->fh % MAX_DESCRIPTORS], failed) != failed;
    fuse_reply_err(request, writes && is_news ? EDQUOT : 0);
}

static void on_flush(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    wait_if_slow(request, node_of(id), "flush");
    reply_saved(request, id, file);
}

static void on_fsync(fuse_req_t request, fuse_ino_t id, int data_only, struct fuse_file_info *file)
{
    (void)data_only;
    if (!fresh_node(request, id))
        return;
    round_trip();
    wait_if_slow(request, node_of(id), "fsync");
    reply_saved(request, id, file);
}

static void on_release(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    (void)id;
    reply_result(request, close((int)file->fh));
}

static void on_fallocate(fuse_req_t request, fuse_ino_t id, int mode, off_t offset, off_t length,
                         struct fuse_file_info *file)
{
    if (!fresh_node(request, id))
        return;
    round_trip();
    reply_result(request, fallocate((int)file->fh, mode, offset, length));
}

static void on_lseek(fuse_req_t request, fuse_ino_t id, off_t offset, int whence,
                     struct fuse_file_info *file)
{
    if (!fresh_node(request, id))
        return;
    round_trip();
    off_t found = lseek((int)file->fh, offset, whence);
    if (found < 0)
        reply_result(request, found);
    else
        fuse_reply_lseek(request, found);
}

void add_content_operations(struct fuse_lowlevel_ops *operations)
{
    operations->open = on_open;
    operations->create = on_create;
    operations->read = on_read;
    operations->write = on_write;
    operations->flush = on_flush;
    operations->fsync = on_fsync;
    operations->release = on_release;
    operations->releasedir = on_release;
    operations->fallocate = on_fallocate;
    operations->lseek = on_lseek;
}
