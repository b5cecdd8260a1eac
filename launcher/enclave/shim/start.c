/* The start of a shim: load the program that the twin holds, as the kernel would have. */
#include <elf.h>
#include <signal.h>
#include <sys/mman.h>

#include "shim.h"

enum { PAGE = 4096, EXIT_REFUSED = 78 };

struct Carried carried;

static long page_start(uint64_t address)
{
    return (long)address & -PAGE;
}

static long page_end(uint64_t address)
{
    return page_start(address + PAGE - 1);
}

/* In the job's first process. The invitation is on Gramine's standard input. */
static void meet_twin(void)
{
    struct Invitation invitation;
    long result =
        GRAMINE(SYS_read, 0, &invitation, sizeof invitation) == sizeof invitation ? 0 : -EIO;
    if (!result)
        result = move_to_slot(GRAMINE(SYS_open, "/dev/null", O_PATH), BLANK_FD);
    for (int fd = 0; fd < FIRST_RESERVED + RESERVED_COUNT && !failed(result); fd++)
        if (fd <= 2 || is_reserved(fd))
            result = GRAMINE(SYS_dup2, BLANK_FD, fd);
    if (failed(result) || failed(connect_twin(&invitation, LINK_FD)))
        GRAMINE(SYS_exit_group, EXIT_REFUSED);
}

/* Gramine has closed the numbers that were close-on-exec, and the twin must do the same. */
static void inherit_descriptors(size_t count)
{
    int highest = -1;
    for (; count; count--) {
        take(&highest, sizeof highest);
        set_twins(highest, true);
    }
    for (int fd = 0; fd <= highest || fd < PIPE_DESCRIPTORS; fd++) {
        if ((is_twins(fd) || pipe_number(fd)) && failed(GRAMINE(SYS_fcntl, fd, F_GETFD))) {
            close_file(fd);
            forget_pipe(fd);
        }
    }
    GRAMINE(SYS_dup2, BLANK_FD, MAPPED_FD);
    GRAMINE(SYS_dup2, BLANK_FD, SPAWNER_FD);
}

static void load_segment(const struct Segment *segment, long shift, long fd)
{
    const uint64_t address = segment->address + shift, data_end = address + segment->file_size;
    const long protection = (long)segment->protection, flags = MAP_PRIVATE | MAP_FIXED;
    long mapped = page_start(address), end = page_end(address + segment->size);
    if (segment->file_size) {
        checked(map(mapped, data_end - mapped, protection, flags, fd, page_start(segment->offset)));
        mapped = page_end(data_end);
        if (segment->size > segment->file_size && protection & PROT_WRITE)
            memset(pointer((long)data_end), 0, mapped - data_end);
    }
    if (mapped < end)
        checked(GRAMINE(SYS_mmap, mapped, end - mapped, protection, flags | MAP_ANONYMOUS, -1));
}

/* Returns how far the image lies from the addresses that it was linked for. */
static long load(const struct Image *image, long fd)
{
    const struct Segment *first = image->segments, *last = first + image->segment_count - 1;
    const long low = page_start(first->address), size = page_end(last->address + last->size) - low;
    const long flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    long shift = image->is_movable
                     ? GRAMINE(SYS_mmap, 0, size, PROT_NONE, flags, -1)
                     : GRAMINE(SYS_mmap, low, size, PROT_NONE, flags | MAP_FIXED_NOREPLACE, -1);
    shift = checked(shift) - low;
    for (const struct Segment *segment = first; segment <= last; segment++) {
        load_segment(segment, shift, fd);
        long gap = page_end(segment->address + segment->size);
        if (segment < last && gap < page_start(segment[1].address))
            GRAMINE(SYS_munmap, gap + shift, page_start(segment[1].address) - gap);
    }
    forget_exposed(fd);
    return shift;
}

/* `stack` holds argc, the arguments, the environment and the auxiliary vector. Returns the address
 * at which the program starts. */
long start(long *stack)
{
    const bool is_first = failed(GRAMINE(SYS_fcntl, LINK_FD, F_GETFD));
    if (is_first)
        meet_twin();
    struct Start next;
    checked(ASK(OP_START, GRAMINE(SYS_getpid), is_first ? id_on_node() : 0));
    take(&next, sizeof next);
    carried = next.carried;
    takes_turns = next.takes_turns;
    id_offset = next.id_offset;
    memcpy(is_lacking, next.is_lacking, sizeof is_lacking);
    inherit_descriptors((reply.length - sizeof next) / sizeof(int));

    const struct Image *program = &next.images[0], *interpreter = &next.images[1];
    const long shift = load(program, PROGRAM_FD);
    const long base = interpreter->segment_count ? load(interpreter, PROGRAM_FD + 1) : 0;
    const long entry = shift + (long)program->entry;

    long *word = stack + 1 + stack[0] + 1;
    while (*word++) {
    }
    for (; word[0] != AT_NULL; word += 2) {
        if (word[0] == AT_PHDR)
            word[1] = shift + (long)program->headers;
        else if (word[0] == AT_PHNUM)
            word[1] = (long)program->header_count;
        else if (word[0] == AT_ENTRY)
            word[1] = entry;
        else if (word[0] == AT_BASE)
            word[1] = base;
        else if (word[0] == AT_SYSINFO_EHDR)
            word[0] = AT_IGNORE; /* Gramine's vDSO would take the CPU clocks past the shim. */
    }
    /* Gramine keeps the last program's signal stack, whose memory is gone. */
    GRAMINE(SYS_sigaltstack, &(const stack_t){.ss_flags = SS_DISABLE}, NULL);
    GRAMINE(SYS_rt_sigprocmask, SIG_SETMASK, &carried.signal_mask, NULL,
            sizeof carried.signal_mask);
    return interpreter->segment_count ? base + (long)interpreter->entry : entry;
}
