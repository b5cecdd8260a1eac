/* The shim: the part of a process in an enclave that sends its file calls to its twin.
 * ../src/lib.rs says why. As from the kernel, a result from -4095 to -1 is a negated errno. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>

#include "shim-wire.h"

/* Results that no system call has. */
enum {
    PASS = -5000,    /* Gramine makes the call as the program asked. */
    AGAIN = -5001,   /* It would wait, so try again. */
    RESTART = -5002, /* Let the pending signals in, then try again. */
};

/* The shim's own descriptors in Gramine. */
enum {
    LINK_FD = FIRST_RESERVED,
    CHILD_LINK_FD,
    MAPPED_FD,  /* the file that was mapped last */
    SPAWNER_FD, /* a pipe to the parent, until vfork's child has run its program */
    BLANK_FD,   /* a copy of it holds the number of each of the twin's descriptors */
};

/* A program's system call. entry.S fills in the first four fields, and reads them back. */
struct Call {
    long number;
    long args[6];
    long stack;
    long return_address;
    uint64_t signal_mask;
    uint64_t waiting_mask; /* which signals do not interrupt it */
    union {
        long done;     /* a write's bytes so far */
        long deadline; /* a poll's */
    };
    long tries;
    long opening; /* the number that an open has taken while it waits, or -1 */
};

/* The kernel's struct sigaction. */
struct Action {
    void (*handler)(int, siginfo_t *, void *);
    unsigned long flags, restorer, mask;
};

/* entry.S */
long gramine_call(long number, long a, long b, long c, long d, long e, long f);
#define GRAMINE_CALL(number, a, b, c, d, e, f, ...)                                                \
    gramine_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
#define GRAMINE(...) GRAMINE_CALL(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0)
void system_call_entry(void);
long call_on_stack(struct Call *call, long (*function)(struct Call *), void *stack_top);
void *memcpy(void *to, const void *from, size_t size);
void *memset(void *to, int byte, size_t size);

static inline bool failed(long result)
{
    return result < 0 && result > -4096;
}

static inline void *pointer(long value)
{
    return (void *)value; // NOLINT(performance-no-int-to-ptr): registers are all there is
}

static inline size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline bool is_handled(const struct Action *action)
{
    return (uintptr_t)action->handler > (uintptr_t)SIG_IGN;
}

/* intercept.c */
extern bool has_threads;
extern uint8_t is_lacking[CALL_NUMBERS];
long intercept(struct Call *call);
long exclusively(struct Call *call, long (*function)(struct Call *));
long pass_on(const struct Call *call);

/* link.c */
extern struct Reply reply;
long connect_twin(const struct Invitation *invitation, int slot);
size_t text_size(const char *text);
void begin_request(long call, const long args[6], const uint64_t lengths[6]);
void put(const void *bytes, size_t size);
long await_reply(void);
void take(void *bytes, size_t size);
const char *take_path(void);
long ask_with_path(enum Op op, const long args[6]);
long ask(long call, const long args[6], const uint64_t lengths[6]);
#define ASK(op, ...) ask(op, (const long[6]){__VA_ARGS__}, NULL)
_Noreturn void stop(enum Lack lack);

/* descriptors.c */
bool is_twins(long fd);
bool is_reserved(long fd);
void set_twins(long fd, bool value);
long put_at(long fd, long handle);
long move_to_slot(long fd, int slot);
long open_file(struct Call *call, long folder, const char *path, long flags, long mode);
long close_file(long fd);
long close_files(unsigned first, unsigned last, long flags);
long duplicate(struct Call *call, long new);
long control_file(struct Call *call);
long control_device(struct Call *call);

/* leases.c */
void forget_lease(long fd);
void tell_position(long fd);
void end_lease(long fd);
void end_leases(void);
long transfer_leased(const struct Call *call);
long seek(const struct Call *call);

/* limits.c */
long limit_resource(struct Call *call);

/* pipes.c */
extern bool takes_turns;
void forget_pipe(long fd);
void copy_pipe(long from, long to);
long pipe_number(long fd);
long make_pipe(struct Call *call);
void end_turns(void);
long transfer_inside(struct Call *call);

/* forward.c */
bool is_forwarded(const struct Call *call);
long forward(const struct Call *call, size_t control_size);
long describe_fully(const struct Call *call);
long describe_own(long fd, void *status);

/* transfer.c */
long transfer(struct Call *call);

/* poll.c */
bool polls_twins(const struct Call *call);
long poll_files(struct Call *call);
long watch_file(struct Call *call);

/* sockets.c */
bool names_socket_file(const struct Call *call);
long bind_socket(struct Call *call);
long connect_socket(struct Call *call);

/* memory.c */
extern bool has_shared_mappings;
long checked(long result);
long open_exposed(long flags);
long expose(long fd, bool is_shared);
void forget_exposed(long fd);
long map(long address, size_t length, long protection, long flags, long fd, long offset);
long unmap(struct Call *call);

/* processes.c */
long fork_process(struct Call *call, long flags, long stack);
long run_program(struct Call *call, long folder, const long rest[3], long flags);
long end_process(struct Call *call);
long await_child(struct Call *call);
long await_change(struct Call *call);

/* usage.c */
long now_ns(void);
long id_on_node(void);
long introduce_thread(struct Call *call);
void forget_usage(void);
void show_usage(const struct Usage *usage, struct rusage *shown);
long tell_usage(struct Call *call);
long tell_times(struct Call *call);
bool is_cpu_clock(long clock);
long read_cpu_clock(struct Call *call);
long open_stat(long fd);

/* ids.c */
extern long id_offset;
long shown_id(long id);
long gramines_id(long shown);
long call_with_ids(struct Call *call);

/* signals.c */
void show_sender(siginfo_t *info);
long set_action(unsigned number, const struct Action *new, struct Action *old, long mask_size);
struct Action action_of(int number);
void raise_signal(int number);
void signal_process(uint64_t set);
uint64_t pending_signals(void);
uint64_t unhandled(uint64_t set);
long create_timer(long clock, const struct sigevent *event, int *id);
long set_timer(long flags, const struct itimerspec *new, const struct itimerspec *old);
long delete_timer(void);

/* start.c */
extern struct Carried carried;
long start(long *stack);
