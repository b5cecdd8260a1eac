/* Kernels that put --work steps of arithmetic between system calls, and so fill the space between
 * the pure ones. */
#include "suite.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* A step multiplies by this odd number, so any number of steps can be checked by one power. */
#define FACTOR 0x9e3779b97f4a7c15U
enum { ROUND_STEPS = 1 << 18, MAX_ROUND_CALLS = 128, PAGE_WORDS = 512 };

static uint64_t advance(uint64_t state, uint64_t steps)
{
    for (uint64_t i = 0; i < steps; i++) {
        state *= FACTOR;
        __asm__ volatile("" : "+r"(state)); /* keeps the compiler from merging steps */
    }
    return state;
}

/* Where advance() takes a state of 1. */
static uint64_t state_after(uint64_t steps)
{
    uint64_t state = 1;
    for (uint64_t power = FACTOR; steps > 0; steps /= 2, power *= power)
        if (steps % 2)
            state *= power;
    return state;
}

/* Keeps rounds short at any --work, so that --seconds can end a run in time. */
static uint64_t calls_per_round(const struct run *run)
{
    uint64_t calls = ROUND_STEPS / run->work + 1;
    return calls < MAX_ROUND_CALLS ? calls : MAX_ROUND_CALLS;
}

/* Runs --work steps `calls` times, with a random read every --touch steps and one system call
 * after each time. Returns the number of faults seen. */
static uint64_t mix(const struct run *run, uint64_t seed, const uint64_t *cells, int file)
{
    size_t count = run->bytes / sizeof *cells;
    uint64_t calls = calls_per_round(run), state = 1, until_touch = run->touch, wrong = 0;
    for (uint64_t call = 0; call < calls; call++) {
        uint64_t left = run->work;
        for (; left >= until_touch; left -= until_touch, until_touch = run->touch) {
            state = advance(state, until_touch);
            size_t place = pick(state + seed, count);
            wrong += cells[place] != place;
        }
        state = advance(state, left);
        until_touch -= left;
        char byte;
        wrong += pread(file, &byte, 1, 0) != 0;
    }
    DAMAGE(run, state);
    return wrong + (state != state_after(calls * run->work));
}

bool kernel_mixed(struct run *run)
{
    size_t count = run->bytes / sizeof(uint64_t);
    uint64_t *cells = allocate(count, sizeof *cells);
    uint64_t wrong = 0;
    int file = scratch_file();
#pragma omp parallel for
    for (size_t i = 0; i < count; i++)
        cells[i] = i;
    while (next_round(run)) {
#pragma omp parallel for reduction(+ : wrong)
        for (int thread = 0; thread < run->threads; thread++)
            wrong += mix(run, scramble(run->rounds) + (uint64_t)thread, cells, file);
    }
    close(file);
    free(cells);
    return wrong == 0;
}

/* Reads a page, works on it and writes it back, as a compressor or a database does. */
bool kernel_filter(struct run *run)
{
    uint64_t page[PAGE_WORDS] = {1};
    size_t pages = run->bytes / sizeof page;
    uint64_t calls = calls_per_round(run), done = 0;
    int file = scratch_file();
    require(write(file, page, sizeof page) == sizeof page, "write a file");
    while (next_round(run))
        for (uint64_t call = 0; call < calls; call++, done++) {
            off_t from = (off_t)(done % pages * sizeof page);
            off_t to = (off_t)((done + 1) % pages * sizeof page);
            require(pread(file, page, sizeof page, from) == sizeof page, "read a file");
            page[0] = advance(page[0], 2 * run->work);
            require(pwrite(file, page, sizeof page, to) == sizeof page, "write a file");
        }
    close(file);
    DAMAGE(run, page[0]);
    return page[0] == state_after(done * 2 * run->work);
}

/* Looks a file up, opens it, asks its size and closes it, as an archiver or a build does. */
bool kernel_metadata(struct run *run)
{
    enum { SIZE = 1234, CALLS_PER_VISIT = 4 };
    char name[] = "teesched-suite-XXXXXX";
    int file = mkstemp(name);
    require(file >= 0 && ftruncate(file, SIZE) == 0, "create a file in the current directory");
    close(file);
    uint64_t visits = calls_per_round(run), steps = CALLS_PER_VISIT * run->work, wrong = 0;
    while (next_round(run)) {
#pragma omp parallel for reduction(+ : wrong)
        for (int thread = 0; thread < run->threads; thread++) {
            uint64_t state = 1;
            for (uint64_t visit = 0; visit < visits; visit++) {
                struct stat named, opened;
                int handle = open(name, O_RDONLY);
                wrong += stat(name, &named) != 0 || fstat(handle, &opened) != 0 ||
                         named.st_size != SIZE || opened.st_size != SIZE;
                close(handle);
                state = advance(state, steps);
            }
            DAMAGE(run, state);
            wrong += state != state_after(visits * steps);
        }
    }
    unlink(name);
    return wrong == 0;
}

struct channel {
    int in, out;
    uint64_t steps;
};

/* Works on each state that arrives and sends it back, until the pipe closes. */
static void *answer(void *argument)
{
    const struct channel *channel = argument;
    uint64_t state;
    while (read(channel->in, &state, sizeof state) == sizeof state) {
        state = advance(state, channel->steps);
        require(write(channel->out, &state, sizeof state) == sizeof state, "write to a pipe");
    }
    return NULL;
}

/* Two threads take turns, so each sleeps and is woken once a turn. */
bool kernel_pipe(struct run *run)
{
    int there[2], back[2];
    if (pipe(there) != 0 || pipe(back) != 0)
        die("cannot make a pipe");
    struct channel channel = {.in = there[0], .out = back[1], .steps = 2 * run->work};
    pthread_t partner;
    if (pthread_create(&partner, NULL, answer, &channel) != 0)
        die("cannot start a thread");
    uint64_t turns = calls_per_round(run), state = 1;
    while (next_round(run))
        for (uint64_t turn = 0; turn < turns; turn++) {
            state = advance(state, channel.steps);
            require(write(there[1], &state, sizeof state) == sizeof state, "write to a pipe");
            require(read(back[0], &state, sizeof state) == sizeof state, "read from a pipe");
        }
    close(there[1]);
    pthread_join(partner, NULL);
    DAMAGE(run, state);
    return state == state_after(run->rounds * turns * 2 * channel.steps);
}
