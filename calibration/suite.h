/* What the kernels of the calibration suite share. */
#ifndef TEESCHED_SUITE_H
#define TEESCHED_SUITE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)

/* One run of a kernel: its parameters, and how far it has come. */
struct run {
    size_t bytes;        /* the memory, or the file, to work on */
    int threads;         /* OpenMP threads */
    uint64_t work;       /* mixed kernels: steps of arithmetic between two system calls */
    uint64_t touch;      /* `mixed`: steps between two random memory accesses */
    uint64_t max_rounds; /* stop after this many rounds, */
    double max_seconds;  /* or, if positive, soon after this long */
    bool corrupt;        /* damage the result, to show that the check notices */
    uint64_t rounds;
    uint64_t next_look; /* the clock is not read until more rounds than this are done */
    double started;
};

/* A kernel works while next_round() allows, and returns whether its result is right. */
typedef bool kernel_fn(struct run *run);

kernel_fn kernel_compute, kernel_cg, kernel_stencil, kernel_sort;
kernel_fn kernel_bfs, kernel_pagerank, kernel_sssp;
kernel_fn kernel_scan, kernel_read, kernel_write, kernel_histogram;
kernel_fn kernel_hash_join, kernel_radix_join;
kernel_fn kernel_syscall, kernel_locks, kernel_file, kernel_fork, kernel_heap;
kernel_fn kernel_mixed, kernel_filter, kernel_metadata, kernel_pipe;

/* What calibration jobs need besides kernels. Each takes its own arguments and returns an exit
 * code. */
int tool_time(int argc, char **argv);
int tool_machine(int argc, char **argv);
int tool_genome(int argc, char **argv);
int tool_ssbd(int argc, char **argv);
int tool_link(int argc, char **argv);
int tool_link_peer(int argc, char **argv);

/* Counts a round and returns true, or returns false once a limit is reached. The first round
 * always runs. */
bool next_round(struct run *run);

/* Adds one to a part of the result if --corrupt was given. */
#define DAMAGE(run, value) ((value) += (run)->corrupt)

double now(void);

/* Prints the message and exits 2. */
#define die(format, ...) (fprintf(stderr, "teesched-suite: " format "\n", ##__VA_ARGS__), exit(2))

/* Exits with errno's text unless `ok`. */
void require(bool ok, const char *action);

/* Zeroed memory; exits if there is none. */
void *allocate(size_t count, size_t size);

/* Reads a number within [low, high], or exits naming the option. */
double number(const char *option, const char *text, double low, double high);

/* Opens a new file in the current directory that vanishes when it is closed. */
int scratch_file(void);

enum { RADIX_BITS = 8, RADIX = 1 << RADIX_BITS };

/* Copies `from` into `to`, stably grouped by the RADIX_BITS bits above `shift`. Group g is then
 * to[starts[g]] up to to[starts[g + 1]]. */
void partition(const uint64_t *from, uint64_t *to, size_t count, int shift,
               size_t starts[RADIX + 1]);

/* A one-to-one scrambling of 64 bits, with the constants of Steele and others' SplitMix64. */
static inline uint64_t scramble(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

/* A pseudo-random index below `count`, without a division. */
static inline size_t pick(uint64_t seed, size_t count)
{
    return (size_t)(((__uint128_t)scramble(seed + 1) * count) >> 64);
}

/* 0 + 1 + ... + (count - 1), modulo 2^64. */
static inline uint64_t sum_below(uint64_t count)
{
    return (uint64_t)((__uint128_t)count * (count - 1) / 2);
}

#endif
