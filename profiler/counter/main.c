/* The tool's entry points: its options, and the events in a process's life. */
#include "counter.h"

#include <pub_tool_libcbase.h>
#include <pub_tool_libcfile.h>
#include <pub_tool_libcprint.h>
#include <pub_tool_libcproc.h>
#include <pub_tool_options.h>
#include <pub_tool_vki.h>
#include <pub_tool_vkiscnums.h>

/* A smaller mapping fails for the same reasons as it does natively. */
#define LARGE_MAPPING (1UL << 30)

static const HChar *fifo = "";

static Bool read_option(const HChar *option)
{
    return VG_STR_CLO(option, "--fifo", fifo) || VG_BOOL_CLO(option, "--drag", drags);
}

static void print_usage(void)
{
    VG_(printf)("    --fifo=PATH    where teesched-profile reads the counts\n");
    VG_(printf)("    --drag=no|yes  run several times as slowly\n");
}

static void start(void)
{
    trace_open(fifo);
}

static IRSB *translate(VgCallbackClosure *closure, IRSB *in, const VexGuestLayout *layout,
                       const VexGuestExtents *extents, const VexArchInfo *host, IRType guest_word,
                       IRType host_word)
{
    IRSB *out = join_vectors(instrument(in));
    add_shortcut(out, closure->tid);
    return out;
}

static void finish(Int exit_code)
{
    trace_send(EVENT_FINISHED);
}

static void before_fork(ThreadId thread)
{
    trace_send(EVENT_RUNNING);
}

static void in_child(ThreadId thread)
{
    trace_restart();
}

static Bool is_exec(UInt call)
{
    return call == __NR_execve || call == __NR_execveat;
}

/* Valgrind refuses to start such a program, and a script may go on without it. */
static Bool is_privileged(Addr path)
{
    struct vg_stat file;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel checks the address. */
    return !sr_isError(VG_(stat)((const HChar *)path, &file)) && VKI_S_ISREG(file.mode) &&
           (file.mode & (VKI_S_ISUID | VKI_S_ISGID));
}

static void before_call(ThreadId thread, UInt call, UWord *arguments, UInt count)
{
    if (is_exec(call))
        trace_send(is_privileged(arguments[call == __NR_execveat]) ? EVENT_PRIVILEGED
                                                                   : EVENT_EXECUTING);
}

/* Valgrind only pretends to set this limit. The next program takes its threads' stacks from it. */
static void set_stack_limit(UWord resource, UWord limit)
{
    if (resource == VKI_RLIMIT_STACK && limit != 0)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): the call has just read from there. */
        VG_(setrlimit)(VKI_RLIMIT_STACK, (const struct vki_rlimit *)limit);
}

static void after_call(ThreadId thread, UInt call, UWord *arguments, UInt count, SysRes result)
{
    /* An exec that returns has failed. */
    if (is_exec(call))
        trace_send(EVENT_RUNNING);
    else if (call == __NR_mmap && sr_isError(result) && arguments[1] >= LARGE_MAPPING)
        trace_send(EVENT_REFUSED_MEMORY);
    else if (call == __NR_setrlimit && !sr_isError(result))
        set_stack_limit(arguments[0], arguments[1]);
    else if (call == __NR_prlimit64 && !sr_isError(result) && arguments[0] == 0)
        set_stack_limit(arguments[1], arguments[2]);
}

/* In an enclave, what a system call returns is copied into the program's own pages. */
static void kernel_wrote(CorePart part, ThreadId thread, Addr address, SizeT length)
{
    if (part == Vg_CoreSysCall)
        trace_touch_pages(address, length);
}

static void describe(void)
{
    VG_(details_name)("teesched-count");
    VG_(details_version)(NULL);
    VG_(details_description)("the counter of teesched profile --probe");
    VG_(details_copyright_author)("Licensed under the GNU GPL, version 3 or later.");
    VG_(details_bug_reports_to)("the teesched maintainers");
    VG_(details_avg_translation_sizeB)(300);
    VG_(basic_tool_funcs)(start, translate, finish);
    VG_(needs_command_line_options)(read_option, print_usage, print_usage);
    VG_(needs_syscall_wrapper)(before_call, after_call);
    VG_(track_post_mem_write)(kernel_wrote);
    VG_(atfork)(before_fork, NULL, in_child);
}

VG_DETERMINE_INTERFACE_VERSION(describe)
