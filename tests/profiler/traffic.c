/* An MPI program with known traffic: traffic ring|star ROUNDS BYTES [MIB]. With MIB, rank r
 * also holds (r + 1) * MIB of memory, and rests before it ends. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
    int rank, ranks, rounds = number(argv[2]), bytes = number(argv[3]);
    MPI_Comm all = MPI_COMM_WORLD;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(all, &rank);
    MPI_Comm_size(all, &ranks);
    int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
    size_t held = argc > 4 ? (size_t)(number(argv[4]) * (rank + 1)) << 20 : 0;
    char *out = calloc(1, bytes + held), *in = calloc(1, bytes);
    memset(out, 1, bytes + held);

    for (int round = 0; round < rounds; round++) {
        if (!strcmp(argv[1], "ring")) {
            MPI_Sendrecv(out, bytes, MPI_BYTE, next, 0, in, bytes, MPI_BYTE, last, 0, all,
                         MPI_STATUS_IGNORE);
        } else if (rank > 0) {
            MPI_Send(out, bytes, MPI_BYTE, 0, 0, all);
        } else {
            for (int from = 1; from < ranks; from++)
                MPI_Recv(in, bytes, MPI_BYTE, from, 0, all, MPI_STATUS_IGNORE);
        }
    }
    if (held)
        usleep(600000);
    if (rank == 0)
        printf("received %d\n", in[0]);
    free(in);
    free(out);
    return MPI_Finalize();
}
