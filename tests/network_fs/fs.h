/* A FUSE file system that passes requests to a backing directory, with the habits of NFS.
 * ../network_fs.py lists them. */
#pragma once

#include <fuse_lowlevel.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>

/* Nodes last as long as the mount, so no node id or file handle ever names a second file. */
struct node {
    fuse_ino_t id;
    int fd;
    char link[32]; /* Reaches the file in calls that take no O_PATH descriptor. */
    ino_t backing_number;
    ino_t number;
    bool has_heir;                /* A newer file has its number. */
    atomic_bool removed_here;     /* It may lack a name without being stale. */
    atomic_bool is_set_aside;     /* It has a .nfs name. */
    const struct node *hidden_in; /* The directory of that name. */
    atomic_uint failed_writes;    /* Those that were over the quota. */
};

extern struct settings {
    const char *backing;
    const char *mount;
    unsigned latency_ms;
    bool has_handles;
} settings;

/* nodes.c */
void start_nodes(void);
fuse_ino_t last_id(void);
struct node *node_of(fuse_ino_t id);
/* Answers the request with ESTALE and returns NULL if another client has removed the file. */
struct node *fresh_node(fuse_req_t request, fuse_ino_t id);
/* These return NULL and set errno if they fail. `adopt` takes an O_PATH descriptor, or -1. */
struct node *adopt(int fd);
struct node *child_of(const struct node *parent, const char *name);
struct fuse_entry_param entry_of(const struct node *node);
void path_of(const struct node *node, char path[PATH_MAX]);

/* waits.c */
void round_trip(void);
void wait_if_slow(fuse_req_t request, const struct node *node, const char *kind);

/* silly.c */
/* Call it before a name goes. Returns 1 if it has moved the file to a .nfs name, 0 or -1. */
int set_aside_if_held(struct node *node, const struct node *parent, const char *name);
void remove_released(void);

/* names.c */
void add_name_operations(struct fuse_lowlevel_ops *operations);
/* Until `end_creating`, what this thread makes belongs to the caller, under their umask. */
void begin_creating(fuse_req_t request);
void end_creating(void);
/* Answers with errno if a system call's result is negative, and otherwise with success. */
void reply_result(fuse_req_t request, long result);

/* contents.c */
void add_content_operations(struct fuse_lowlevel_ops *operations);

/* attributes.c */
void add_attribute_operations(struct fuse_lowlevel_ops *operations);
