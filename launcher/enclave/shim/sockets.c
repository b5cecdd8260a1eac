/* Unix sockets that are named by a path. Gramine connects the job's own, but gives them no file. */
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "shim.h"

enum { PATH_START = offsetof(struct sockaddr_un, sun_path) };

bool names_socket_file(const struct Call *call)
{
    const struct sockaddr_un *address = pointer(call->args[1]);
    size_t size = (unsigned)call->args[2];
    return address && size > PATH_START && size <= sizeof *address &&
           address->sun_family == AF_UNIX && address->sun_path[0];
}

static long path_of(const struct Call *call)
{
    static char path[sizeof(struct sockaddr_un)];
    memset(path, 0, sizeof path);
    memcpy(path, pointer(call->args[1] + PATH_START), (unsigned)call->args[2] - PATH_START);
    return (long)path;
}

long bind_socket(struct Call *call)
{
    struct Call file = {.number = SYS_mknod, .args = {path_of(call), S_IFSOCK | ACCESSPERMS}};
    long result = forward(&file, 0);
    if (failed(result))
        return result == -EEXIST ? -EADDRINUSE : result;
    result = pass_on(call);
    file.number = SYS_unlink;
    if (failed(result))
        forward(&file, 0);
    return result;
}

/* If the twin connects instead, the descriptor becomes the twin's. */
long connect_socket(struct Call *call)
{
    long fd = (int)call->args[0], result = pass_on(call);
    if (result != -ENOENT && result != -ECONNREFUSED)
        return result;
    long is_quick = GRAMINE(SYS_fcntl, fd, F_GETFL) & O_NONBLOCK;
    result = ask_with_path(OP_CONNECT, (const long[6]){fd, path_of(call), is_quick});
    if (!result) {
        put_at(fd, BLANK_FD);
        set_twins(fd, true);
    }
    return result;
}
