/* What a calibration job needs on a node that has only a shell. */
#include "suite.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TIMED_OUT = 124, NOT_FOUND = 127, GRACE_SECONDS = 5 };

/* Waits for `child` until `deadline`. Returns 0 when it has ended, else SIGALRM or the signal that
 * asked us to stop. */
static int await(pid_t child, int *status, const sigset_t *signals, double deadline)
{
    while (waitpid(child, status, WNOHANG) == 0) {
        double left = deadline - now();
        if (left <= 0)
            return SIGALRM;
        time_t whole = (time_t)left;
        struct timespec wait = {whole, (long)((left - (double)whole) * 1e9)};
        int received = sigtimedwait(signals, NULL, &wait);
        if (received > 0 && received != SIGCHLD)
            return received;
    }
    return 0;
}

/* time SECONDS FILE COMMAND...: exits as the command does, or with 124 after ending its whole
 * process group at the limit. */
int tool_time(int argc, char **argv)
{
    if (argc < 3)
        die("usage: teesched-suite time SECONDS FILE COMMAND...");
    double limit = number("SECONDS", argv[0], 1e-3, 1e7);
    sigset_t signals, before;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, &before);

    double started = now();
    pid_t child = fork();
    require(child >= 0, "fork");
    if (child == 0) {
        setpgid(0, 0);
        sigprocmask(SIG_SETMASK, &before, NULL);
        execvp(argv[2], argv + 2);
        fprintf(stderr, "teesched-suite: cannot run %s: %m\n", argv[2]);
        _exit(NOT_FOUND);
    }
    setpgid(child, child);
    int status = 0;
    int stopped_by = await(child, &status, &signals, started + limit);
    double elapsed = now() - started;
    if (stopped_by) {
        kill(-child, SIGTERM);
        await(child, &status, &signals, now() + GRACE_SECONDS);
        kill(-child, SIGKILL);
        return stopped_by == SIGALRM ? TIMED_OUT : 128 + stopped_by;
    }
    FILE *file = fopen(argv[1], "w");
    require(file && fprintf(file, "%.6f\n", elapsed) > 0 && fclose(file) == 0, "write the time");
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* ssbd COMMAND...: disables speculative store bypass, as SGX v2 does, and becomes the command. */
int tool_ssbd(int argc, char **argv)
{
    if (argc < 1)
        die("usage: teesched-suite ssbd COMMAND...");
    require(prctl(PR_SET_SPECULATION_CTRL, PR_SPEC_STORE_BYPASS, PR_SPEC_DISABLE, 0, 0) == 0,
            "disable speculative store bypass on this CPU and kernel");
    execvp(argv[0], argv);
    die("cannot run %s: %m", argv[0]);
}

/* The size of the last-level cache in KiB, or 0 if the kernel does not say. */
static long cache_kib(void)
{
    long largest = 0;
    for (int index = 0;; index++) {
        char path[64], line[32];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
        FILE *file = fopen(path, "r");
        if (!file)
            return largest;
        long size = fgets(line, sizeof line, file) ? strtol(line, NULL, 10) : 0;
        largest = size > largest ? size : largest;
        fclose(file);
    }
}

/* The CPUs are those this process may run on, whatever Slurm believes the node has. */
int tool_machine(int argc, char **argv)
{
    enum { MAX_CPUS = 8192 };
    if (argc > 0)
        die("machine takes no argument, not '%s'", argv[0]);
    cpu_set_t allowed[MAX_CPUS / CPU_SETSIZE];
    require(sched_getaffinity(0, sizeof allowed, allowed) == 0, "read the CPU affinity");
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    printf("{\"cpus\": %d, \"mem_mib\": %zu, \"llc_mib\": %ld}\n",
           CPU_COUNT_S(sizeof allowed, allowed), memory / MIB, cache_kib() / 1024);
    return 0;
}

static void write_bases(FILE *file, size_t first, size_t count, size_t mutated)
{
    for (size_t i = first; i < first + count; i++)
        fputc("ACGT"[(pick(i, 4) + (i == mutated)) % 4], file);
    fputc('\n', file);
}

/* genome BASES READS: a random genome, and reads from it with one substitution each. */
int tool_genome(int argc, char **argv)
{
    enum { READ_LENGTH = 100 };
    if (argc != 2)
        die("usage: teesched-suite genome BASES READS");
    size_t lines = (size_t)number("BASES", argv[0], 1000, 4e9) / READ_LENGTH;
    size_t reads = (size_t)number("READS", argv[1], 1, 1e9);

    FILE *file = fopen("genome.fa", "w");
    require(file != NULL, "write genome.fa");
    fputs(">synthetic\n", file);
    for (size_t line = 0; line < lines; line++)
        write_bases(file, line * READ_LENGTH, READ_LENGTH, SIZE_MAX);
    require(fclose(file) == 0, "write genome.fa");

    file = fopen("reads.fa", "w");
    require(file != NULL, "write reads.fa");
    for (size_t read = 0; read < reads; read++) {
        size_t first = pick(scramble(read), (lines - 1) * READ_LENGTH);
        fprintf(file, ">read%zu\n", read);
        write_bases(file, first, READ_LENGTH, first + read % READ_LENGTH);
    }
    require(fclose(file) == 0, "write reads.fa");
    return 0;
}
