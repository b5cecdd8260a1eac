/* Each MPI rank contributes its number plus one, and the first prints the sum. With an argument,
 * the first also sends that to all the others, reversed, and counts only those that got it.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { MOST = 256 };

int main(int argc, char **argv)
{
    char reversed[MOST] = {0};
    char received[MOST] = {0};
    int rank = 0;
    int sum = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const size_t length = argc > 1 ? strnlen(argv[1], MOST - 1) : 0;
    for (size_t at = 0; at < length; at++) {
        reversed[at] = argv[1][length - 1 - at];
    }
    MPI_Bcast(rank == 0 ? reversed : received, MOST, MPI_CHAR, 0, MPI_COMM_WORLD);
    const int own = rank == 0 || strcmp(received, reversed) == 0 ? rank + 1 : 0;
    MPI_Reduce(&own, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("sum %d\n", sum);
    }
    return MPI_Finalize();
}
