/* Kernels that each stress one pattern of memory access. */
#include "suite.h"

#include <stdlib.h>

enum { ACCESSES = 1 << 16, BINS = 64 };

/* An array that holds 0, 1, 2 and so on. */
static uint64_t *make_column(size_t count)
{
    uint64_t *column = allocate(count, sizeof *column);
#pragma omp parallel for
    for (size_t i = 0; i < count; i++)
        column[i] = i;
    return column;
}

/* Sums the values below a limit that changes from round to round. */
bool kernel_scan(struct run *run)
{
    size_t count = run->bytes / sizeof(uint64_t);
    uint64_t *column = make_column(count);
    DAMAGE(run, column[0]);
    bool right = true;
    while (next_round(run)) {
        uint64_t limit = count / 2 + run->rounds % 1000, sum = 0;
#pragma omp parallel for reduction(+ : sum)
        for (size_t i = 0; i < count; i++)
            sum += column[i] < limit ? column[i] : 0;
        right &= sum == sum_below(limit);
    }
    free(column);
    return right;
}

/* Each address depends on the value read before it, so reads cannot overlap. */
bool kernel_read(struct run *run)
{
    size_t count = run->bytes / sizeof(uint64_t);
    uint64_t *column = make_column(count);
    uint64_t wrong = 0;
    DAMAGE(run, column[0]);
    while (next_round(run)) {
#pragma omp parallel for reduction(+ : wrong)
        for (int thread = 0; thread < run->threads; thread++) {
            uint64_t seed = scramble(run->rounds) + scramble((uint64_t)thread << 32);
            size_t place = 0;
            for (uint64_t i = 0; i < ACCESSES; i++) {
                uint64_t value = column[place];
                wrong += value != place;
                place = pick(seed + (i << 40) + value, count);
            }
        }
    }
    free(column);
    return wrong == 0;
}

/* Each thread increments random cells of its own slice; no increment may be lost. */
bool kernel_write(struct run *run)
{
    size_t threads = (size_t)run->threads;
    size_t count = run->bytes / sizeof(uint64_t), slice = count / threads;
    uint64_t *column = make_column(count);
    while (next_round(run)) {
#pragma omp parallel for
        for (size_t thread = 0; thread < threads; thread++) {
            uint64_t seed = (run->rounds * threads + thread) * ACCESSES;
            for (uint64_t i = 0; i < ACCESSES; i++)
                column[thread * slice + pick(seed + i, slice)]++;
        }
    }
    DAMAGE(run, column[0]);
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += column[i];
    free(column);
    return sum == sum_below(count) + run->rounds * threads * ACCESSES;
}

/* Stores whose addresses come from loads: the loop that suffers most without speculative store
 * bypass (Lutsch and others, EDBT 2025). */
bool kernel_histogram(struct run *run)
{
    size_t count = run->bytes / sizeof(uint32_t);
    uint32_t *keys = allocate(count, sizeof *keys);
    uint64_t key_sum = 0, bins[BINS] = {0};
#pragma omp parallel for reduction(+ : key_sum)
    for (size_t i = 0; i < count; i++) {
        keys[i] = (uint32_t)pick(i, BINS);
        key_sum += keys[i];
    }
    while (next_round(run)) {
#pragma omp parallel for reduction(+ : bins[:BINS])
        for (size_t i = 0; i < count; i++)
            bins[keys[i]]++;
    }
    DAMAGE(run, bins[1]);
    uint64_t counted = 0, weighted = 0;
    for (size_t bin = 0; bin < BINS; bin++) {
        counted += bins[bin];
        weighted += bins[bin] * bin;
    }
    free(keys);
    return counted == count * run->rounds && weighted == key_sum * run->rounds;
}
