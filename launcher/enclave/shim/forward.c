/* The system calls that the twin makes as they are. ../src/calls.rs has the table. */
#include <sys/stat.h>

#include "shim.h"

/* A plain value is an input of no bytes, and so is an argument that a call does not have. */
enum Kind { KIND_IN, KIND_FILE, KIND_FOLDER, KIND_PATH, KIND_TEXT, KIND_BYTES, KIND_OUT };

static const struct Form {
    bool is_forwarded;
    struct {
        uint8_t kind, size;
    } args[6];
} forms[] = {FORWARDED_CALLS};

/* Linux stores no larger value of an extended attribute. */
enum { MOST_BYTES = 65536 };
/* A small device number is its major times this, plus its minor. */
enum { MINORS = 256 };

/* Whether the file at argument `index` is the node's. */
static bool is_on_node(const struct Call *call, int index)
{
    enum Kind kind = forms[call->number].args[index].kind;
    long fd = (int)call->args[index];
    if (kind != KIND_FOLDER)
        return kind != KIND_FILE || is_twins(fd);
    const char *path = pointer(call->args[index + 1]);
    return fd == AT_FDCWD || is_twins(fd) || (path && *path == '/');
}

/* The C library's fstat, which needs describe_own() if the descriptor is Gramine's. */
static bool is_own_fstat(const struct Call *call)
{
    const char *path = pointer(call->args[1]);
    return call->number == SYS_newfstatat && !is_on_node(call, 0) &&
           call->args[3] & AT_EMPTY_PATH && (!path || !*path);
}

bool is_forwarded(const struct Call *call)
{
    if ((unsigned long)call->number >= sizeof forms / sizeof *forms ||
        !forms[call->number].is_forwarded)
        return false;
    for (int index = 0; index < 5; index++)
        if (!is_on_node(call, index))
            return is_own_fstat(call);
    return true;
}

/* `diff <(a) <(b)` and `cp /dev/null f` tell files apart by their inode numbers. Gramine has none
 * for a pipe, and for a device it has another than `stat` gives. */
long describe_own(long fd, void *status)
{
    static const char devices[][16] = {
        [3] = "/dev/null", [5] = "/dev/zero", [8] = "/dev/random", [9] = "/dev/urandom"};
    long result = is_reserved(fd) ? -EBADF : GRAMINE(SYS_fstat, fd, status);
    struct stat *found = status;
    if (result)
        return result;
    const size_t minor = found->st_rdev - MINORS; /* their major is 1 */
    if (S_ISCHR(found->st_mode) && minor < sizeof devices / sizeof *devices && *devices[minor])
        return forward(
            &(const struct Call){.number = SYS_stat, .args = {(long)devices[minor], (long)status}},
            0);
    if (!found->st_ino)
        found->st_ino = pipe_number(fd) ? pipe_number(fd) : (GRAMINE(SYS_getpid) << 32) + (int)fd;
    return 0;
}

/* Looks up a name that is Gramine's. `at` is the index of the path. */
static long look_inside(const struct Call *call, int at)
{
    struct Call inside = *call;
    inside.args[at] = (long)take_path();
    bool is_stat = call->number == SYS_stat ||
                   (call->number == SYS_newfstatat && !(call->args[3] & AT_SYMLINK_NOFOLLOW));
    bool is_access = call->number == SYS_access || call->number == SYS_faccessat;
    if (reply.answer != ANSWER_DESCRIPTOR || !(is_stat || is_access))
        return pass_on(&inside);
    struct stat unused;
    long result = describe_own(reply.detail, is_stat ? pointer(call->args[at + 1]) : &unused);
    return result == -EBADF ? -ENOENT : result;
}

/* `control_size` is the size of what the last argument of fcntl or ioctl points to, or 0. */
long forward(const struct Call *call, size_t control_size)
{
    if (is_own_fstat(call))
        return describe_own(call->args[0], pointer(call->args[2]));
    const struct Form *form = &forms[call->number];
    uint64_t lengths[6] = {0};
    int path = 0, output = 0;
    for (int index = 5; index >= 0; index--) {
        enum Kind kind = form->args[index].kind;
        size_t size = form->args[index].size;
        path = kind == KIND_PATH ? index : path;
        output = kind == KIND_OUT ? index : output;
        if (!call->args[index])
            continue;
        if (kind == KIND_PATH || kind == KIND_TEXT)
            lengths[index] = text_size(pointer(call->args[index]));
        else if (kind == KIND_BYTES && (size_t)call->args[size] > MOST_BYTES)
            return -E2BIG;
        else if (kind == KIND_BYTES)
            lengths[index] = call->args[size];
        else
            lengths[index] = kind == KIND_OUT ? control_size : size;
    }
    long result = ask(call->number, call->args, lengths);
    if (reply.answer == ANSWER_INSIDE || reply.answer == ANSWER_DESCRIPTOR)
        return look_inside(call, path);
    take(pointer(call->args[output]), reply.length);
    return result;
}

/* Gramine lacks statx, and a program that has seen it work on the node's files does not fall back.
 */
long describe_fully(const struct Call *call)
{
    const long *a = call->args;
    long result = is_forwarded(call) ? forward(call, 0) : -ENOSYS;
    if (result != -ENOSYS)
        return result;
    struct stat plain = {0};
    const long flags = a[2] & (AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW);
    const struct Call older = {.number = SYS_newfstatat, .args = {a[0], a[1], (long)&plain, flags}};
    result = is_forwarded(&older) ? forward(&older, 0) : pass_on(&older);
    if (result)
        return result;
    *(struct statx *)pointer(a[4]) = (struct statx){
        .stx_mask = STATX_BASIC_STATS,
        .stx_blksize = plain.st_blksize,
        .stx_nlink = plain.st_nlink,
        .stx_uid = plain.st_uid,
        .stx_gid = plain.st_gid,
        .stx_mode = plain.st_mode,
        .stx_ino = plain.st_ino,
        .stx_size = plain.st_size,
        .stx_rdev_major = plain.st_rdev / MINORS,
        .stx_rdev_minor = plain.st_rdev % MINORS,
        .stx_dev_major = plain.st_dev / MINORS,
        .stx_dev_minor = plain.st_dev % MINORS,
    };
    return 0;
}
