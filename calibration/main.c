/* teesched-suite: runs one self-checking kernel and prints how long it took. */
#include "suite.h"

#include <inttypes.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Vertices and matrix columns are 32-bit numbers, which this size keeps in range. */
#define MAX_SIZE_MIB 131072
#define MAX_THREADS 4096
#define MAX_COUNT 1e15

static bool kernel_empty(struct run *run)
{
    next_round(run);
    return true;
}

static const struct {
    const char *name;
    kernel_fn *run;
    const char *summary;
} kernels[] = {
    {"empty", kernel_empty, "nothing, to measure start-up"},
    {"compute", kernel_compute, "numerical integration in registers"},
    {"cg", kernel_cg, "conjugate gradient on a scattered sparse matrix"},
    {"stencil", kernel_stencil, "five-point heat diffusion"},
    {"sort", kernel_sort, "radix sort of integers"},
    {"bfs", kernel_bfs, "breadth-first search"},
    {"pagerank", kernel_pagerank, "PageRank"},
    {"sssp", kernel_sssp, "single-source shortest paths"},
    {"scan", kernel_scan, "filtering scan of a column"},
    {"read", kernel_read, "dependent random reads"},
    {"write", kernel_write, "random writes"},
    {"histogram", kernel_histogram, "counting into a few bins"},
    {"hash-join", kernel_hash_join, "join through one shared hash table"},
    {"radix-join", kernel_radix_join, "join of radix partitions"},
    {"syscall", kernel_syscall, "a storm of cheap system calls"},
    {"locks", kernel_locks, "threads contending for a mutex"},
    {"file", kernel_file, "writing a file and reading it back"},
    {"fork", kernel_fork, "short-lived child processes"},
    {"heap", kernel_heap, "a heap that grows and is given back"},
    {"mixed", kernel_mixed, "arithmetic, random memory and system calls"},
    {"filter", kernel_filter, "arithmetic between small reads and writes"},
    {"metadata", kernel_metadata, "arithmetic between opens and stats"},
    {"pipe", kernel_pipe, "arithmetic in two threads that wake each other"},
};

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
} tools[] = {
    {"time", tool_time}, {"machine", tool_machine}, {"genome", tool_genome},
    {"ssbd", tool_ssbd}, {"link", tool_link},       {"link-peer", tool_link_peer},
};

static void print_usage(FILE *stream)
{
    fputs("usage: teesched-suite KERNEL [OPTION...]\n"
          "       teesched-suite time SECONDS FILE COMMAND...  write COMMAND's wall time to FILE\n"
          "       teesched-suite machine                       print CPUs, memory and cache\n"
          "       teesched-suite genome BASES READS            write genome.fa and reads.fa\n"
          "       teesched-suite ssbd COMMAND...               run without store bypass\n"
          "       teesched-suite link ADDRESS SECONDS REPEATS COMMAND...\n"
          "                      time TCP from ADDRESS to the teesched-suite that COMMAND runs\n"
          "\noptions:\n"
          "  --size MIB    memory to work on (16)\n"
          "  --threads N   threads (1)\n"
          "  --rounds N    repeat the work N times (1, or unlimited with --seconds)\n"
          "  --seconds S   start no round after S seconds\n"
          "  --at-least N  but do N rounds first (1)\n"
          "  --work N      mixed kernels: steps of arithmetic between system calls (1000)\n"
          "  --touch N     mixed: steps between random memory accesses (100)\n"
          "  --corrupt     damage the result, which the check must notice\n"
          "\nexit codes: 0 right result, 1 wrong result, 2 could not run\n"
          "\nkernels:\n",
          stream);
    for (size_t i = 0; i < COUNT(kernels); i++)
        fprintf(stream, "  %-12s%s\n", kernels[i].name, kernels[i].summary);
}

static struct run parse_options(int argc, char **argv)
{
    struct run run = {.bytes = 16 * MIB, .threads = 1, .work = 1000, .touch = 100};
    for (int i = 0; i < argc; i++) {
        const char *option = argv[i];
        if (strcmp(option, "--corrupt") == 0) {
            run.corrupt = true;
            continue;
        }
        const char *value = ++i < argc ? argv[i] : "";
        if (strcmp(option, "--size") == 0)
            run.bytes = (size_t)number(option, value, 1, MAX_SIZE_MIB) * MIB;
        else if (strcmp(option, "--threads") == 0)
            run.threads = (int)number(option, value, 1, MAX_THREADS);
        else if (strcmp(option, "--rounds") == 0)
            run.max_rounds = (uint64_t)number(option, value, 1, MAX_COUNT);
        else if (strcmp(option, "--at-least") == 0)
            run.next_look = (uint64_t)number(option, value, 1, MAX_COUNT) - 1;
        else if (strcmp(option, "--seconds") == 0)
            run.max_seconds = number(option, value, 1e-3, 1e6);
        else if (strcmp(option, "--work") == 0)
            run.work = (uint64_t)number(option, value, 1, 1e9);
        else if (strcmp(option, "--touch") == 0)
            run.touch = (uint64_t)number(option, value, 1, 1e9);
        else
            die("unknown option '%s'; see teesched-suite --help", option);
    }
    if (run.max_rounds == 0)
        run.max_rounds = run.max_seconds > 0 ? UINT64_MAX : 1;
    return run;
}

/* The time includes making and checking the data, because a profile of the process does too. */
static int measure(const char *name, kernel_fn *kernel, struct run run)
{
    omp_set_dynamic(0);
    omp_set_num_threads(run.threads);
    run.started = now();
    if (!kernel(&run)) {
        fprintf(stderr, "teesched-suite: %s computed a wrong result\n", name);
        return 1;
    }
    printf("teesched-suite rounds %" PRIu64 " seconds %.6f\n", run.rounds, now() - run.started);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return 2;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        print_usage(stdout);
        return 0;
    }
    for (size_t i = 0; i < COUNT(tools); i++)
        if (strcmp(argv[1], tools[i].name) == 0)
            return tools[i].run(argc - 2, argv + 2);
    for (size_t i = 0; i < COUNT(kernels); i++)
        if (strcmp(argv[1], kernels[i].name) == 0)
            return measure(argv[1], kernels[i].run, parse_options(argc - 2, argv + 2));
    die("unknown kernel '%s'; see teesched-suite --help", argv[1]);
}
