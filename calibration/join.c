/* Joins of a table of unique keys with one of foreign keys, half of which have a partner. */
#include "suite.h"

#include <stdlib.h>
#include <string.h>

enum { PROBES_PER_KEY = 4, SLOTS_PER_KEY = 2 };

struct tables {
    size_t key_count, probe_count;
    uint64_t *keys, *probes;
    uint64_t matches; /* what the join must find */
};

/* No key is zero, which marks a free slot. */
static struct tables make_tables(size_t key_count)
{
    struct tables tables = {.key_count = key_count, .probe_count = key_count * PROBES_PER_KEY};
    tables.keys = allocate(key_count + tables.probe_count, sizeof *tables.keys);
    tables.probes = tables.keys + key_count;
    uint64_t matches = 0;
#pragma omp parallel for
    for (size_t i = 0; i < key_count; i++)
        tables.keys[i] = scramble(i + 1);
#pragma omp parallel for reduction(+ : matches)
    for (size_t i = 0; i < tables.probe_count; i++) {
        size_t partner = pick(i, 2 * key_count);
        tables.probes[i] = scramble(partner + 1);
        matches += partner < key_count;
    }
    tables.matches = matches;
    return tables;
}

static void insert(uint64_t *slots, size_t size, uint64_t key)
{
    for (size_t i = pick(key, size);; i = i + 1 < size ? i + 1 : 0) {
        uint64_t vacant = 0;
        if (__atomic_compare_exchange_n(&slots[i], &vacant, key, false, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return;
    }
}

static bool contains(const uint64_t *slots, size_t size, uint64_t key)
{
    for (size_t i = pick(key, size); slots[i] != 0; i = i + 1 < size ? i + 1 : 0)
        if (slots[i] == key)
            return true;
    return false;
}

bool kernel_hash_join(struct run *run)
{
    struct tables tables =
        make_tables(run->bytes / ((1 + PROBES_PER_KEY + SLOTS_PER_KEY) * sizeof(uint64_t)));
    size_t size = tables.key_count * SLOTS_PER_KEY;
    uint64_t *slots = allocate(size, sizeof *slots);
    uint64_t matches = 0;
    while (next_round(run)) {
        memset(slots, 0, size * sizeof *slots);
#pragma omp parallel for
        for (size_t i = 0; i < tables.key_count; i++)
            insert(slots, size, tables.keys[i]);
#pragma omp parallel for reduction(+ : matches)
        for (size_t i = 0; i < tables.probe_count; i++)
            matches += contains(slots, size, tables.probes[i]);
    }
    DAMAGE(run, matches);
    free(slots);
    free(tables.keys);
    return matches == tables.matches * run->rounds;
}

static uint64_t join_group(const uint64_t *keys, size_t key_count, const uint64_t *probes,
                           size_t probe_count)
{
    size_t size = key_count * SLOTS_PER_KEY + 1;
    uint64_t *slots = allocate(size, sizeof *slots);
    uint64_t matches = 0;
    for (size_t i = 0; i < key_count; i++)
        insert(slots, size, keys[i]);
    for (size_t i = 0; i < probe_count; i++)
        matches += contains(slots, size, probes[i]);
    free(slots);
    return matches;
}

bool kernel_radix_join(struct run *run)
{
    struct tables tables = make_tables(run->bytes / (sizeof(uint64_t) * 2 * (1 + PROBES_PER_KEY)));
    uint64_t *keys = allocate(tables.key_count + tables.probe_count, sizeof *keys);
    uint64_t *probes = keys + tables.key_count;
    uint64_t matches = 0;
    size_t key_at[RADIX + 1], probe_at[RADIX + 1];
    while (next_round(run)) {
        partition(tables.keys, keys, tables.key_count, 0, key_at);
        partition(tables.probes, probes, tables.probe_count, 0, probe_at);
#pragma omp parallel for schedule(dynamic) reduction(+ : matches)
        for (size_t g = 0; g < RADIX; g++)
            matches += join_group(keys + key_at[g], key_at[g + 1] - key_at[g], probes + probe_at[g],
                                  probe_at[g + 1] - probe_at[g]);
    }
    DAMAGE(run, matches);
    free(keys);
    free(tables.keys);
    return matches == tables.matches * run->rounds;
}
