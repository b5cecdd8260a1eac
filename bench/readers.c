/* Prints how many reads a second some threads make together. files.py makes what they read.
 *
 * usage: readers blocks|files FIRST COUNT READS
 *
 * Reader N takes either scattered blocks of the file N, or the whole files N.0, N.1 and so on. Each
 * stops after a second, or after READS reads. Nothing is read twice, so no cache helps. */
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { BLOCK = 4096, STRIDE = 1 << 20, MAX_READERS = 64 };

static bool whole_files;
static long most_reads;
static double began;
static atomic_long next_reader, reads;
static pthread_barrier_t ready, go;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void read_block(int fd, off_t offset, const char *name)
{
    char block[BLOCK];
    if (pread(fd, block, sizeof block, offset) != sizeof block)
        err(1, "cannot read %s", name);
}

static void *reader(void *unused)
{
    long number = next_reader++;
    char name[48];
    snprintf(name, sizeof name, "%ld", number);
    int fd = whole_files ? -1 : open(name, O_RDONLY);
    pthread_barrier_wait(&ready);
    pthread_barrier_wait(&go);
    for (long done = 0; done < most_reads && now() < began + 1; done++, reads++) {
        if (whole_files) {
            snprintf(name, sizeof name, "%ld.%ld", number, done);
            fd = open(name, O_RDONLY);
            read_block(fd, 0, name);
            close(fd);
        } else {
            /* Backwards, so that no kernel reads ahead. */
            read_block(fd, (most_reads - done) * STRIDE, name);
        }
    }
    return unused;
}

int main(int argc, char **argv)
{
    long count = argc == 5 ? strtol(argv[3], NULL, 10) : 0;
    if (count < 1 || count > MAX_READERS)
        errx(2, "usage: readers blocks|files FIRST COUNT READS");
    whole_files = strcmp(argv[1], "files") == 0;
    next_reader = strtol(argv[2], NULL, 10);
    most_reads = strtol(argv[4], NULL, 10);
    pthread_t threads[MAX_READERS];
    pthread_barrier_init(&ready, NULL, count + 1);
    pthread_barrier_init(&go, NULL, count + 1);
    for (long at = 0; at < count; at++)
        if (pthread_create(&threads[at], NULL, reader, NULL) != 0)
            errx(1, "cannot start a thread");
    pthread_barrier_wait(&ready);
    began = now();
    pthread_barrier_wait(&go);
    for (long at = 0; at < count; at++)
        pthread_join(threads[at], NULL);
    printf("%f\n", (double)reads / (now() - began));
    return 0;
}
