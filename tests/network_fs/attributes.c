/* Requests on a file's attributes, plain and extended. The kernel has checked the permissions. */
#include "fs.h"

#include <string.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

static void reply_attributes(fuse_req_t request, const struct node *node)
{
    struct fuse_entry_param entry = entry_of(node);
    fuse_reply_attr(request, &entry.attr, entry.attr_timeout);
}

static void on_getattr(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    (void)file;
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    wait_if_slow(request, node, "getattr");
    reply_attributes(request, node);
}

static struct timespec new_time(struct timespec given, int parts, int is_set, int is_now)
{
    if (parts & is_now)
        return (struct timespec){.tv_nsec = UTIME_NOW};
    return parts & is_set ? given : (struct timespec){.tv_nsec = UTIME_OMIT};
}

static int change(const struct node *node, const struct stat *new, int parts)
{
    uid_t uid = parts & FUSE_SET_ATTR_UID ? new->st_uid : (uid_t)-1;
    gid_t gid = parts & FUSE_SET_ATTR_GID ? new->st_gid : (gid_t)-1;
    if (parts & (FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID) && chown(node->link, uid, gid) != 0)
        return -1;
    if (parts & FUSE_SET_ATTR_MODE && chmod(node->link, new->st_mode) != 0)
        return -1;
    if (parts & FUSE_SET_ATTR_SIZE && truncate(node->link, new->st_size) != 0)
        return -1;
    struct timespec times[] = {
        new_time(new->st_atim, parts, FUSE_SET_ATTR_ATIME, FUSE_SET_ATTR_ATIME_NOW),
        new_time(new->st_mtim, parts, FUSE_SET_ATTR_MTIME, FUSE_SET_ATTR_MTIME_NOW),
    };
    return utimensat(AT_FDCWD, node->link, times, 0);
}

static void on_setattr(fuse_req_t request, fuse_ino_t id, struct stat *new, int parts,
                       struct fuse_file_info *file)
{
    (void)file;
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    if (change(node, new, parts) == 0)
        reply_attributes(request, node);
    else
        reply_result(request, -1);
}

static void on_readlink(fuse_req_t request, fuse_ino_t id)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    char target[PATH_MAX + 1] = "";
    if (readlinkat(node->fd, "", target, PATH_MAX) < 0)
        reply_result(request, -1);
    else
        fuse_reply_readlink(request, target);
}

static void on_statfs(fuse_req_t request, fuse_ino_t id)
{
    struct statvfs figures;
    round_trip();
    if (fstatvfs(node_of(id)->fd, &figures) == 0)
        fuse_reply_statfs(request, &figures);
    else
        reply_result(request, -1);
}

static void reply_value(fuse_req_t request, size_t wanted, const char *value, ssize_t length)
{
    if (length < 0)
        reply_result(request, length);
    else if (wanted == 0)
        fuse_reply_xattr(request, length);
    else
        fuse_reply_buf(request, value, length);
}

static void on_getxattr(fuse_req_t request, fuse_ino_t id, const char *name, size_t size)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    /* The kernel asks for the others by itself, which an NFS client answers without the server. */
    if (strncmp(name, "user.", strlen("user.")) == 0)
        round_trip();
    char value[XATTR_SIZE_MAX];
    size = size < sizeof value ? size : sizeof value;
    reply_value(request, size, value, getxattr(node->link, name, value, size));
}

static void on_listxattr(fuse_req_t request, fuse_ino_t id, size_t size)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    char names[XATTR_LIST_MAX];
    size = size < sizeof names ? size : sizeof names;
    reply_value(request, size, names, listxattr(node->link, names, size));
}

static void on_setxattr(fuse_req_t request, fuse_ino_t id, const char *name, const char *value,
                        size_t size, int flags)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    reply_result(request, setxattr(node->link, name, value, size, flags));
}

static void on_removexattr(fuse_req_t request, fuse_ino_t id, const char *name)
{
    const struct node *node = fresh_node(request, id);
    if (!node)
        return;
    round_trip();
    reply_result(request, removexattr(node->link, name));
}

void add_attribute_operations(struct fuse_lowlevel_ops *operations)
{
    operations->getattr = on_getattr;
    operations->setattr = on_setattr;
    operations->readlink = on_readlink;
    operations->statfs = on_statfs;
    operations->getxattr = on_getxattr;
    operations->listxattr = on_listxattr;
    operations->setxattr = on_setxattr;
    operations->removexattr = on_removexattr;
}
