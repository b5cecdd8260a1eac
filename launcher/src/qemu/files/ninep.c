/* Preloaded into QEMU, so that a job can create FIFOs and sockets over 9p.
 *
 * QEMU's 9p server rightly refuses to open special files (CVE-2023-2861). Before 9.2 it also
 * refuses the O_PATH handle by which it sets the mode of a new FIFO or socket, so a job could
 * create neither. Such a handle allows no I/O, and later versions exempt it; this does the same for
 * earlier ones.
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/types.h>

int fstat64(int fd, struct stat64 *buf)
{
    const int result = fstatat64(fd, "", buf, AT_EMPTY_PATH);

    if (result == 0 && (S_ISFIFO(buf->st_mode) || S_ISSOCK(buf->st_mode)) &&
        (fcntl(fd, F_GETFL) & O_PATH) != 0) {
        buf->st_mode = (buf->st_mode & ~(mode_t)S_IFMT) | S_IFREG;
    }
    return result;
}
