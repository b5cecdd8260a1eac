/* Kernels in the manner of scientific codes. */
#include "suite.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Integrates 4 / (1 + x^2) over [0, 1] by the midpoint rule, which gives pi. */
bool kernel_compute(struct run *run)
{
    enum { STEPS = 1 << 20 };
    double total = 0;
    while (next_round(run)) {
#pragma omp parallel for reduction(+ : total)
        for (int i = 0; i < STEPS; i++) {
            double x = (i + 0.5) / STEPS;
            total += 4 / (1 + x * x) / STEPS;
        }
    }
    double pi = total / (double)run->rounds;
    DAMAGE(run, pi);
    return fabs(pi - M_PI) < 1e-4;
}

/* Each row holds DIAGONAL, and -1 at LINKS columns. Links come in pairs, a permutation and its
 * inverse, so the matrix is symmetric, and positive definite because the diagonal dominates. */
enum { LINKS = 8 };
static const double DIAGONAL = LINKS + 0.01;

struct system {
    size_t rows;
    uint32_t (*columns)[LINKS];
    double *solution, *residual, *direction, *product;
};

static double right_side(size_t row)
{
    return (double)pick(row, 1000) / 1000;
}

static void link_rows(struct system *system)
{
    /* Primes above any row count, so multiplying by one permutes the rows. */
    static const uint64_t primes[LINKS / 2] = {2654435761U, 3266489917U, 2246822519U, 4294967291U};
#pragma omp parallel for
    for (size_t row = 0; row < system->rows; row++)
        for (size_t k = 0; k < LINKS / 2; k++) {
            size_t column = (row * primes[k] + k) % system->rows;
            system->columns[row][2 * k] = (uint32_t)column;
            system->columns[column][2 * k + 1] = (uint32_t)row;
        }
}

/* Sets `product` to the matrix times `vector`, and returns its dot product with `vector`. */
static double multiply(struct system *system, const double *vector)
{
    double dot = 0;
#pragma omp parallel for reduction(+ : dot)
    for (size_t row = 0; row < system->rows; row++) {
        double sum = DIAGONAL * vector[row];
        for (int k = 0; k < LINKS; k++)
            sum -= vector[system->columns[row][k]];
        system->product[row] = sum;
        dot += sum * vector[row];
    }
    return dot;
}

/* Starts from a solution of zero, and returns the squared residual. */
static double restart(struct system *system)
{
    double squares = 0;
#pragma omp parallel for reduction(+ : squares)
    for (size_t row = 0; row < system->rows; row++) {
        system->solution[row] = 0;
        system->residual[row] = system->direction[row] = right_side(row);
        squares += system->residual[row] * system->residual[row];
    }
    return squares;
}

static double iterate(struct system *system, double squares)
{
    double step = squares / multiply(system, system->direction);
    double next = 0;
#pragma omp parallel for reduction(+ : next)
    for (size_t row = 0; row < system->rows; row++) {
        system->solution[row] += step * system->direction[row];
        system->residual[row] -= step * system->product[row];
        next += system->residual[row] * system->residual[row];
    }
#pragma omp parallel for
    for (size_t row = 0; row < system->rows; row++)
        system->direction[row] = system->residual[row] + next / squares * system->direction[row];
    return next;
}

/* The residual that the iteration carries along must be the true one. */
bool kernel_cg(struct run *run)
{
    size_t rows = run->bytes / (LINKS * sizeof(uint32_t) + 4 * sizeof(double));
    double *vectors = allocate(4 * rows, sizeof *vectors);
    struct system system = {.rows = rows,
                            .columns = allocate(rows, sizeof *system.columns),
                            .solution = vectors,
                            .residual = vectors + rows,
                            .direction = vectors + 2 * rows,
                            .product = vectors + 3 * rows};
    link_rows(&system);
    double squares = 0;
    while (next_round(run))
        squares = iterate(&system, squares < 1e-12 ? restart(&system) : squares);

    DAMAGE(run, system.solution[0]);
    multiply(&system, system.solution);
    bool right = true;
    for (size_t row = 0; row < rows; row++)
        right &= fabs(right_side(row) - system.product[row] - system.residual[row]) < 1e-6;
    free(system.columns);
    free(vectors);
    return right;
}

enum { WIDTH = 1024 };

static long double total_heat(const double *grid, size_t cells)
{
    long double total = 0;
#pragma omp parallel for reduction(+ : total)
    for (size_t i = 0; i < cells; i++)
        total += grid[i];
    return total;
}

/* Diffusion on a torus keeps the total heat. */
bool kernel_stencil(struct run *run)
{
    size_t height = run->bytes / (2 * sizeof(double) * WIDTH);
    size_t cells = height * WIDTH;
    double *grids = allocate(2 * cells, sizeof *grids);
    double *from = grids, *to = grids + cells;
#pragma omp parallel for
    for (size_t i = 0; i < cells; i++)
        from[i] = (double)pick(i, 1024) / 1024;
    long double heat = total_heat(from, cells);

    while (next_round(run)) {
#pragma omp parallel for
        for (size_t y = 0; y < height; y++) {
            const double *above = from + (y + height - 1) % height * WIDTH;
            const double *below = from + (y + 1) % height * WIDTH;
            const double *row = from + y * WIDTH;
            for (size_t x = 0; x < WIDTH; x++) {
                double sides = row[(x + WIDTH - 1) % WIDTH] + row[(x + 1) % WIDTH];
                to[y * WIDTH + x] = row[x] / 2 + (above[x] + below[x] + sides) / 8;
            }
        }
        double *swap = from;
        from = to;
        to = swap;
    }
    DAMAGE(run, from[0]);
    bool right = fabsl(total_heat(from, cells) - heat) < 0.5;
    free(grids);
    return right;
}

/* Sorts 32-bit keys; the result must ascend and hold the same keys. */
bool kernel_sort(struct run *run)
{
    size_t count = run->bytes / (2 * sizeof(uint64_t));
    uint64_t *keys = allocate(2 * count, sizeof *keys);
    uint64_t *spare = keys + count;
    uint64_t fingerprint = 0;
    size_t starts[RADIX + 1];
    while (next_round(run)) {
        fingerprint = 0;
#pragma omp parallel for reduction(+ : fingerprint)
        for (size_t i = 0; i < count; i++) {
            keys[i] = scramble(i + run->rounds * count) >> 32;
            fingerprint += scramble(keys[i]);
        }
        for (int shift = 0; shift < 32; shift += 2 * RADIX_BITS) {
            partition(keys, spare, count, shift, starts);
            partition(spare, keys, count, shift + RADIX_BITS, starts);
        }
    }
    DAMAGE(run, keys[0]);
    bool ascending = true;
    for (size_t i = 0; i < count; i++) {
        ascending &= i == 0 || keys[i - 1] <= keys[i];
        fingerprint -= scramble(keys[i]);
    }
    free(keys);
    return ascending && fingerprint == 0;
}
