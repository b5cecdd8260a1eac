/* Kernels that each lean on one service of the operating system. */
#include "suite.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE = 4096, BLOCK = 65536, BLOCK_WORDS = BLOCK / sizeof(uint64_t) };

/* The calls go to a real file, because a library OS answers getpid and /dev/null by itself. */
bool kernel_syscall(struct run *run)
{
    enum { CALLS = 256 };
    uint64_t stored = scramble(1), wrong = 0;
    int *files = allocate((size_t)run->threads, sizeof *files);
    for (int thread = 0; thread < run->threads; thread++) {
        files[thread] = scratch_file();
        require(write(files[thread], &stored, sizeof stored) == sizeof stored, "write a file");
    }
    DAMAGE(run, stored);
    while (next_round(run)) {
#pragma omp parallel for reduction(+ : wrong)
        for (int thread = 0; thread < run->threads; thread++)
            for (int i = 0; i < CALLS; i++) {
                uint64_t value = 0;
                wrong += pread(files[thread], &value, sizeof value, 0) < 0 || value != stored;
            }
    }
    for (int thread = 0; thread < run->threads; thread++)
        close(files[thread]);
    free(files);
    return wrong == 0;
}

/* The mutex guards a slow update, which would lose counts if two threads overlapped. */
bool kernel_locks(struct run *run)
{
    enum { TURNS = 1024, HELD_STEPS = 64 };
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    volatile uint64_t counter = 0;
    while (next_round(run)) {
#pragma omp parallel for
        for (int thread = 0; thread < run->threads; thread++)
            for (int turn = 0; turn < TURNS; turn++) {
                pthread_mutex_lock(&mutex);
                for (int step = 0; step < HELD_STEPS; step++)
                    counter++;
                pthread_mutex_unlock(&mutex);
            }
    }
    DAMAGE(run, counter);
    return counter == run->rounds * (uint64_t)run->threads * TURNS * HELD_STEPS;
}

/* Each thread writes its share of the blocks; then all are read back and compared. */
bool kernel_file(struct run *run)
{
    size_t blocks = run->bytes / BLOCK;
    int file = scratch_file();
    uint64_t wrong = 0;
    while (next_round(run)) {
#pragma omp parallel for
        for (size_t b = 0; b < blocks; b++) {
            uint64_t block[BLOCK_WORDS];
            for (size_t i = 0; i < BLOCK_WORDS; i++)
                block[i] = run->rounds + b + i;
            DAMAGE(run, block[0]);
            require(pwrite(file, block, BLOCK, (off_t)(b * BLOCK)) == BLOCK, "write a file");
        }
#pragma omp parallel for reduction(+ : wrong)
        for (size_t b = 0; b < blocks; b++) {
            uint64_t block[BLOCK_WORDS];
            require(pread(file, block, BLOCK, (off_t)(b * BLOCK)) == BLOCK, "read a file");
            for (size_t i = 0; i < BLOCK_WORDS; i++)
                wrong += block[i] != run->rounds + b + i;
        }
    }
    close(file);
    return wrong == 0;
}

/* Starts --threads children a round. Each reports a byte of its parent's memory as its exit
 * code. */
bool kernel_fork(struct run *run)
{
    unsigned char *memory = allocate(run->bytes, 1);
    for (size_t i = 0; i < run->bytes; i += PAGE)
        memory[i] = (unsigned char)(i / PAGE);
    bool right = true;
    while (next_round(run)) {
        size_t page = pick(run->rounds, run->bytes / PAGE);
        DAMAGE(run, memory[page * PAGE]);
        for (int i = 0; i < run->threads; i++) {
            pid_t child = fork();
            require(child >= 0, "fork");
            if (child == 0)
                _exit(memory[page * PAGE]);
        }
        for (int i = 0; i < run->threads; i++) {
            int status = 0;
            require(wait(&status) > 0, "wait for a child");
            right &= WIFEXITED(status) && WEXITSTATUS(status) == (unsigned char)page;
        }
    }
    free(memory);
    return right;
}

/* Maps the memory a mebibyte at a time, as malloc does for large blocks. New pages must be zero,
 * and must keep what is written to them. */
bool kernel_heap(struct run *run)
{
    size_t count = run->bytes / MIB;
    unsigned char **chunks = allocate(count, sizeof *chunks);
    uint64_t wrong = 0;
    while (next_round(run)) {
#pragma omp parallel for
        for (size_t c = 0; c < count; c++) {
            chunks[c] = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            require(chunks[c] != MAP_FAILED, "grow the heap");
            for (size_t i = 0; i < MIB; i += PAGE)
                chunks[c][i] = (unsigned char)c;
        }
        DAMAGE(run, chunks[0][0]);
#pragma omp parallel for reduction(+ : wrong)
        for (size_t c = 0; c < count; c++) {
            for (size_t i = 0; i < MIB; i += PAGE)
                wrong += chunks[c][i] != (unsigned char)c || chunks[c][i + 1] != 0;
            munmap(chunks[c], MIB);
        }
    }
    free(chunks);
    return wrong == 0;
}
