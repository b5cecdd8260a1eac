/* Mapping the twin's files, and patching the code among them. */
#include <sys/mman.h>

#include "shim.h"

/* A jump spans 2 GiB. This leaves half for the code's own length. */
enum { PAGE = 4096, NEAR = 1 << 30, JUMP = 0xe9, JUMP_BYTES = 5 };

bool has_shared_mappings;

/* The descriptor whose file is at MAPPED_FD. A library takes several mappings in a row. */
static long exposed = -1;
static bool is_exposed_shared;

void forget_exposed(long fd)
{
    if (fd == exposed) {
        GRAMINE(SYS_dup2, BLANK_FD, MAPPED_FD);
        exposed = -1;
    }
}

/* Opens in Gramine the file that the twin's reply names. */
long open_exposed(long flags)
{
    const char *path = take_path();
    long fd = GRAMINE(SYS_open, path, flags);
    /* Only then does Gramine forget what the name stood for. */
    if (reply.answer == ANSWER_LINK)
        GRAMINE(SYS_unlink, path);
    return fd;
}

/* Opens one of the twin's files in Gramine too, at MAPPED_FD. */
long expose(long fd, bool is_shared)
{
    if (fd == exposed && is_shared == is_exposed_shared)
        return 0;
    forget_exposed(exposed);
    long flags = ASK(OP_EXPOSE, fd, is_shared);
    if (failed(flags))
        return flags;
    long result = move_to_slot(open_exposed(flags), MAPPED_FD);
    if (failed(result))
        return result;
    exposed = fd;
    is_exposed_shared = is_shared;
    return 0;
}

static long allocate_near(long address, size_t size)
{
    for (long distance = PAGE; distance < NEAR; distance *= 2) {
        for (int side = -1; side <= 1; side += 2) {
            long hint = address + side * distance;
            if (hint <= 0)
                continue;
            long area = GRAMINE(SYS_mmap, hint, size, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1);
            if (!failed(area) && area > address - NEAR && area < address + NEAR)
                return area;
            if (!failed(area))
                GRAMINE(SYS_munmap, area, size);
        }
    }
    stop(LACK_MEMORY);
}

/* Takes the result of a call without which the program cannot be loaded. */
long checked(long result)
{
    if (failed(result))
        stop(LACK_MEMORY);
    return result;
}

static long patch(long address, size_t length, long protection, long fd, long offset)
{
    long size = ASK(OP_PATCHES, fd, offset, (long)length, address, 0);
    if (size <= 0)
        return size;
    long area = allocate_near(address, size);
    if (ASK(OP_PATCHES, fd, offset, (long)length, address, area) != size)
        stop(LACK_MEMORY);
    take(pointer(area), size);
    *(void (**)(void))pointer(area) = system_call_entry;
    checked(GRAMINE(SYS_mprotect, area, size, PROT_READ | PROT_EXEC));

    /* Gramine copies at each fork what was ever writable, so leave the rest of the code alone. */
    struct Patch jump;
    take(&jump, sizeof jump);
    const long first = (long)jump.address & -PAGE, span = reply.detail + JUMP_BYTES - first;
    checked(GRAMINE(SYS_mprotect, first, span, protection | PROT_WRITE));
    for (;; take(&jump, sizeof jump)) {
        int32_t distance = (int32_t)(jump.target - jump.address - JUMP_BYTES);
        *(uint8_t *)pointer((long)jump.address) = JUMP;
        memcpy(pointer((long)jump.address + 1), &distance, sizeof distance);
        if ((long)jump.address == reply.detail)
            break;
    }
    checked(GRAMINE(SYS_mprotect, first, span, protection));
    return 0;
}

/* Also takes the descriptors at which the twin holds a new program. */
long map(long address, size_t length, long protection, long flags, long fd, long offset)
{
    bool is_shared = flags & MAP_SHARED;
    bool is_on_node = !(flags & MAP_ANONYMOUS) && (is_twins(fd) || is_reserved(fd));
    long result = is_on_node ? expose(fd, is_shared) : 0;
    if (failed(result))
        return result;
    address =
        GRAMINE(SYS_mmap, address, length, protection, flags, is_on_node ? MAPPED_FD : fd, offset);
    if (failed(address))
        return address;
    if (is_shared && (!is_on_node || protection & PROT_WRITE)) {
        has_shared_mappings = true;
        result = ASK(OP_MAPPED, is_on_node ? fd : -1, offset, (long)length, address);
    } else if (!is_shared && protection & PROT_EXEC) {
        result = patch(address, length, protection, fd, offset);
    }
    if (failed(result))
        GRAMINE(SYS_munmap, address, length);
    return failed(result) ? result : address;
}

long unmap(struct Call *call)
{
    long result = pass_on(call);
    if (!result)
        has_shared_mappings =
            ASK(OP_UNMAPPED, call->args[0], (call->args[1] + PAGE - 1) & -PAGE) > 0;
    return result;
}
