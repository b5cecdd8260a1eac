/* Rounds, errors, memory and radix partitioning, for all kernels. */
#include "suite.h"

#include <omp.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool next_round(struct run *run)
{
    if (run->rounds >= run->max_rounds)
        return false;
    /* Reading the clock can leave an enclave, so it is read ever more rarely. */
    if (run->max_seconds > 0 && run->rounds > run->next_look) {
        if (now() - run->started >= run->max_seconds)
            return false;
        run->next_look = run->rounds + run->rounds / 16;
    }
    run->rounds++;
    return true;
}

void require(bool ok, const char *action)
{
    if (!ok)
        die("cannot %s: %m", action);
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory)
        die("cannot allocate %zu MiB; give a smaller --size", count * size / MIB);
    return memory;
}

double number(const char *option, const char *text, double low, double high)
{
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value >= low && value <= high))
        die("%s: '%s' is not a number from %g to %g", option, text, low, high);
    return value;
}

int scratch_file(void)
{
    char name[] = "teesched-suite-XXXXXX";
    int file = mkstemp(name);
    require(file >= 0, "create a file in the current directory");
    require(unlink(name) == 0, "unlink a scratch file");
    return file;
}

void partition(const uint64_t *from, uint64_t *to, size_t count, int shift,
               size_t starts[RADIX + 1])
{
    size_t slices = (size_t)omp_get_max_threads();
    size_t(*next)[RADIX] = allocate(slices, sizeof *next);

#pragma omp parallel for
    for (size_t slice = 0; slice < slices; slice++)
        for (size_t i = count * slice / slices; i < count * (slice + 1) / slices; i++)
            next[slice][(from[i] >> shift) % RADIX]++;

    size_t position = 0;
    for (size_t group = 0; group < RADIX; group++) {
        starts[group] = position;
        for (size_t slice = 0; slice < slices; slice++) {
            size_t members = next[slice][group];
            next[slice][group] = position;
            position += members;
        }
    }
    starts[RADIX] = position;

#pragma omp parallel for
    for (size_t slice = 0; slice < slices; slice++)
        for (size_t i = count * slice / slices; i < count * (slice + 1) / slices; i++)
            to[next[slice][(from[i] >> shift) % RADIX]++] = from[i];
    free(next);
}
