/* Graph kernels, on a random directed graph. */
#include "suite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEGREE = 8, BYTES_PER_VERTEX = 48, MAX_WEIGHT = 4, BATCH = 256 };
#define UNREACHED UINT32_MAX

struct graph {
    size_t vertices;
    uint32_t (*neighbours)[DEGREE];
};

/* Each vertex's first edge leads to the next vertex, so all can be reached. */
static struct graph make_graph(const struct run *run)
{
    struct graph graph = {.vertices = run->bytes / BYTES_PER_VERTEX};
    graph.neighbours = allocate(graph.vertices, sizeof *graph.neighbours);
#pragma omp parallel for
    for (size_t v = 0; v < graph.vertices; v++) {
        graph.neighbours[v][0] = (uint32_t)((v + 1) % graph.vertices);
        for (size_t k = 1; k < DEGREE; k++)
            graph.neighbours[v][k] = (uint32_t)pick(v * DEGREE + k, graph.vertices);
    }
    return graph;
}

struct search {
    struct graph graph;
    bool weighted;
    uint32_t *distance;
    uint32_t *queued_at; /* the last step at which each vertex joined the frontier */
    uint32_t *frontier, *next;
    size_t next_count;
};

static uint32_t weight(const struct search *search, size_t vertex, size_t edge)
{
    return search->weighted ? 1 + (uint32_t)((vertex + edge) % MAX_WEIGHT) : 1;
}

/* Lowers a vertex's distance to `offer`, and returns whether that was an improvement. */
static bool improve(uint32_t *distance, uint32_t offer)
{
    uint32_t known = __atomic_load_n(distance, __ATOMIC_RELAXED);
    while (offer < known)
        if (__atomic_compare_exchange_n(distance, &known, offer, true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return true;
    return false;
}

/* Relaxes the edges of at most BATCH frontier vertices, and queues the vertices that improved. */
static void relax(struct search *search, size_t first, size_t end, uint32_t step)
{
    uint32_t found[BATCH * DEGREE];
    size_t count = 0;
    for (size_t i = first; i < end; i++) {
        uint32_t v = search->frontier[i];
        uint32_t here = __atomic_load_n(&search->distance[v], __ATOMIC_RELAXED);
        for (size_t k = 0; k < DEGREE; k++) {
            uint32_t w = search->graph.neighbours[v][k];
            if (improve(&search->distance[w], here + weight(search, v, k)) &&
                __atomic_exchange_n(&search->queued_at[w], step, __ATOMIC_RELAXED) != step)
                found[count++] = w;
        }
    }
    size_t place = __atomic_fetch_add(&search->next_count, count, __ATOMIC_RELAXED);
    memcpy(search->next + place, found, count * sizeof *found);
}

/* Frontier-based Bellman-Ford from vertex 0, which with unit weights is breadth-first search. */
static void explore(struct search *search)
{
    memset(search->distance, 0xff, search->graph.vertices * sizeof *search->distance);
    memset(search->queued_at, 0, search->graph.vertices * sizeof *search->queued_at);
    search->distance[0] = search->frontier[0] = 0;
    size_t count = 1;
    for (uint32_t step = 1; count > 0; step++) {
        search->next_count = 0;
#pragma omp parallel for schedule(dynamic)
        for (size_t first = 0; first < count; first += BATCH)
            relax(search, first, first + BATCH < count ? first + BATCH : count, step);
        uint32_t *swap = search->frontier;
        search->frontier = search->next;
        search->next = swap;
        count = search->next_count;
    }
}

/* Distances are shortest if no edge offers less, and some edge offers each of them. */
static bool distances_are_shortest(struct search *search)
{
    size_t vertices = search->graph.vertices;
    uint32_t *offered = memset(search->queued_at, 0xff, vertices * sizeof *offered);
    offered[0] = 0;
#pragma omp parallel for
    for (size_t v = 0; v < vertices; v++)
        for (size_t k = 0; k < DEGREE && search->distance[v] != UNREACHED; k++)
            improve(&offered[search->graph.neighbours[v][k]],
                    search->distance[v] + weight(search, v, k));
    return memcmp(offered, search->distance, vertices * sizeof *offered) == 0;
}

static bool shortest_paths(struct run *run, bool weighted)
{
    struct graph graph = make_graph(run);
    uint32_t *arrays = allocate(4 * graph.vertices, sizeof *arrays);
    struct search search = {.graph = graph,
                            .weighted = weighted,
                            .distance = arrays,
                            .queued_at = arrays + graph.vertices,
                            .frontier = arrays + 2 * graph.vertices,
                            .next = arrays + 3 * graph.vertices};
    while (next_round(run))
        explore(&search);
    DAMAGE(run, search.distance[1]);
    bool right = distances_are_shortest(&search);
    free(arrays);
    free(graph.neighbours);
    return right;
}

bool kernel_bfs(struct run *run)
{
    return shortest_paths(run, false);
}

bool kernel_sssp(struct run *run)
{
    return shortest_paths(run, true);
}

/* Each vertex pulls rank from its neighbours. Ranks must go on summing to one. */
bool kernel_pagerank(struct run *run)
{
    const double damping = 0.85;
    struct graph graph = make_graph(run);
    size_t vertices = graph.vertices;
    double *rank = allocate(vertices, sizeof *rank);
    float *share = allocate(vertices, sizeof *share);
    uint32_t *pullers = allocate(vertices, sizeof *pullers);
    for (size_t v = 0; v < vertices; v++) {
        rank[v] = 1 / (double)vertices;
        for (size_t k = 0; k < DEGREE; k++)
            pullers[graph.neighbours[v][k]]++;
    }
    while (next_round(run)) {
#pragma omp parallel for
        for (size_t v = 0; v < vertices; v++)
            share[v] = (float)(rank[v] / pullers[v]);
#pragma omp parallel for
        for (size_t v = 0; v < vertices; v++) {
            double pulled = 0;
            for (size_t k = 0; k < DEGREE; k++)
                pulled += share[graph.neighbours[v][k]];
            rank[v] = (1 - damping) / (double)vertices + damping * pulled;
        }
    }
    DAMAGE(run, rank[0]);
    double total = 0;
    for (size_t v = 0; v < vertices; v++)
        total += rank[v];
    free(pullers);
    free(share);
    free(rank);
    free(graph.neighbours);
    return fabs(total - 1) < 1e-4;
}
