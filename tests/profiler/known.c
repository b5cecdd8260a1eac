/* Programs of known behaviour, for the profiler's tests and benchmarks. See main for the modes. */
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MIB = 1 << 20, BLOCK = 64 << 10, MAX_THREADS = 64 };

static double clock_s(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static uint64_t *map(size_t mib)
{
    void *memory =
        mmap(NULL, mib * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        exit(1);
    madvise(memory, mib * MIB, MADV_NOHUGEPAGE);
    return memory;
}

static uint64_t *allocate(size_t mib)
{
    return memset(map(mib), 1, mib * MIB);
}

static void pass(volatile uint64_t *memory, size_t mib)
{
    for (size_t i = 0; i < mib * MIB / sizeof *memory; i += 8)
        memory[i]++;
}

/* A pass that is slower than memory. */
static void slow_pass(volatile uint64_t *memory, size_t mib)
{
    uint64_t state = 1;
    for (size_t i = 0; i < mib * MIB / sizeof *memory; i++)
        state = (state * state + memory[i]) * 6364136223846793005U;
    memory[0] = state;
}

/* So much work for each word that a busy machine's memory hardly changes the pace. */
static void crawl_pass(volatile uint64_t *memory, size_t mib)
{
    uint64_t state = 1;
    for (size_t i = 0; i < mib * MIB / sizeof *memory * 8; i++)
        state = (state * state + memory[i / 8]) * 6364136223846793005U;
    memory[0] = state;
}

static void (*sweep_pass)(volatile uint64_t *, size_t) = slow_pass;

/* Loops over the first `span` MiB for `seconds` of CPU time, and returns the MiB covered. */
static double sweep(uint64_t *memory, size_t span, double seconds)
{
    double covered = 0;
    for (double end = clock_s(CLOCK_THREAD_CPUTIME_ID) + seconds;
         clock_s(CLOCK_THREAD_CPUTIME_ID) < end;) {
        sweep_pass(memory, span);
        covered += (double)span;
    }
    return covered;
}

static void *rest(void *seconds)
{
    usleep((useconds_t)(*(double *)seconds * 1e6));
    return NULL;
}

static void threads(size_t count, double seconds)
{
    pthread_t thread[MAX_THREADS];
    for (size_t i = 0; i < count; i++)
        pthread_create(&thread[i], NULL, rest, &seconds);
    for (size_t i = 0; i < count; i++)
        pthread_join(thread[i], NULL);
}

static void *gather(void *barrier)
{
    pthread_barrier_wait(barrier);
    return NULL;
}

/* Has `count` more threads at one moment. */
static void crowd(size_t count)
{
    static pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, (unsigned)count + 1);
    for (pthread_t thread; count > 0; count--)
        if (pthread_create(&thread, NULL, gather, &barrier))
            exit(1);
    gather(&barrier);
}

static void *fill_stack(void *mib)
{
    volatile char frame[*(size_t *)mib * MIB];
    for (size_t left = sizeof frame; left > 0; left -= 1024)
        frame[left - 1] = 1;
    return NULL;
}

static void stack(size_t mib, int in_thread)
{
    pthread_t thread;
    if (!in_thread)
        fill_stack(&mib);
    else if (pthread_create(&thread, NULL, fill_stack, &mib) || pthread_join(thread, NULL))
        exit(1);
}

/* Goes on to use `mib` MiB. If there are any, it gives up without an error. */
static int reserve(size_t gib, size_t mib)
{
    if (mmap(NULL, gib << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
        return mib == 0;
    allocate(mib + 1);
    return 0;
}

static int crash_under_valgrind(void)
{
    const char *preloaded = getenv("LD_PRELOAD");
    return preloaded && strstr(preloaded, "vgpreload") ? raise(SIGSEGV) : 0;
}

static void share(size_t mib, size_t workers, double seconds)
{
    allocate(mib);
    for (size_t i = 0; i < workers; i++) {
        if (fork() == 0) {
            rest(&seconds);
            _exit(0);
        }
    }
    while (wait(NULL) > 0)
        continue;
}

/* Waits until `count` processes in this directory have come this far, and a little longer. */
static void meet(size_t count)
{
    int file = open("known.arrivals", O_CREAT | O_WRONLY | O_APPEND, 0666);
    if (write(file, ".", 1) != 1)
        exit(1);
    while (lseek(file, 0, SEEK_END) < (off_t)count)
        usleep(10000);
    usleep(500000);
}

/* Prints how many times SIGRTMIN came, which unlike other signals is never merged. */
static void count_signals(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &set, NULL);
    dprintf(STDOUT_FILENO, "ready\n");
    int count = 0;
    struct timespec patience = {.tv_sec = 20};
    for (; sigtimedwait(&set, NULL, &patience) > 0; count++)
        patience = (struct timespec){.tv_nsec = 500000000};
    printf("%d\n", count);
}

static void calls(size_t plain, size_t futexes)
{
    int word = 0;
    for (size_t i = 0; i < plain; i++)
        syscall(SYS_getppid);
    for (size_t i = 0; i < futexes; i++)
        syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

static void compute(size_t millions)
{
    uint64_t state = 1;
    for (size_t i = 0; i < millions * 1000000; i++) {
        state = state * 6364136223846793005U + 1;
        __asm__ volatile("" : "+r"(state));
    }
}

/* Changes `count` cache lines among `mib` MiB, in order or at random. */
static void visit(size_t mib, size_t count, int randomly)
{
    volatile uint64_t *memory = map(mib);
    uint64_t state = 1, lines = mib * MIB / 64;
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005U + 1;
        memory[8 * ((randomly ? state >> 32 : i) % lines)] += state;
    }
}

/* Counts 16-bit keys, so that the address of every store comes from a load. */
static void histogram(size_t count)
{
    static volatile uint16_t keys[1 << 16];
    static volatile uint32_t bins[1 << 16];
    for (size_t i = 0; i < count; i++)
        bins[keys[i % (1 << 16)]]++;
}

/* The same with weights, which puts arithmetic between the load and the store. */
static void weigh(size_t count)
{
    static volatile uint16_t keys[1 << 16];
    static volatile double bins[1 << 16], weight = 3;
    for (size_t i = 0; i < count; i++)
        bins[keys[i % (1 << 16)]] += weight * weight;
}

/* Reads neighbouring words around every third page. Only the outermost lie in the other two. */
static void straddle(size_t mib)
{
    volatile uint64_t *memory = map(mib);
    for (volatile uint64_t *at = memory + 512; at < memory + mib * MIB / 8 - 1000; at += 1536)
        *at = at[1] + at[-1] + at[2] + at[510] + at[512] + at[511];
}

static double *locked;

static void unlock(int signal)
{
    /* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): on Linux it is a bare system call. */
    if (mprotect(locked, MIB, PROT_READ | PROT_WRITE) != 0)
        _exit(signal);
}

/* Exits 0 only if a row of arithmetic goes on from a fault in its middle, and repeats nothing. */
static int resume(void)
{
    double sum = 1;
    locked = (double *)map(1);
    signal(SIGSEGV, unlock);
    mprotect(locked, MIB, PROT_NONE);
    __asm__ volatile("addsd %0, %0; movsd %0, %1; addsd %1, %0" : "+x"(sum), "=m"(*locked));
    return sum != 4;
}

static void leave(int signal)
{
    _exit(signal != SIGILL);
}

/* An AVX-512 instruction. The run succeeds on a CPU without it too. */
static void wide_instruction(void)
{
    signal(SIGILL, leave);
    __asm__ volatile("vpxorq %%zmm0, %%zmm0, %%zmm0" ::: "xmm0");
}

/* Writes and reads back a scratch file of 16 MiB in the current directory. */
static void io(size_t rounds)
{
    static char block[BLOCK];
    char name[] = "known.XXXXXX";
    int file = mkstemp(name);
    unlink(name);
    for (size_t i = 0; i < rounds * (16 * MIB / BLOCK); i++) {
        off_t at = (off_t)(i * BLOCK % (16 * (size_t)MIB));
        if (pwrite(file, block, BLOCK, at) != BLOCK || pread(file, block, BLOCK, at) != BLOCK)
            exit(1);
    }
}

int main(int argc, char **argv)
{
    double number[3] = {0};
    for (int i = 2; i < argc && i < 5; i++)
        number[i - 2] = strtod(argv[i], NULL);
    const char *mode = argc > 1 ? argv[1] : "";
    size_t first = (size_t)number[0];
    size_t second = (size_t)number[1];

    if (!strcmp(mode, "stream")) { /* as sweep, at the speed of memory */
        sweep_pass = pass;
        mode = "sweep";
    } else if (!strcmp(mode, "crawl")) { /* as sweep, eight times slower */
        sweep_pass = crawl_pass;
        mode = "sweep";
    }
    if (!strcmp(mode, "hold")) { /* MIB SECONDS */
        allocate(first);
        rest(&number[1]);
    } else if (!strcmp(mode, "meet")) { /* MIB COUNT */
        allocate(first);
        meet(second);
    } else if (!strcmp(mode, "signals")) {
        count_signals();
    } else if (!strcmp(mode, "sweep")) { /* MIB SPAN SECONDS: prints MiB per CPU-second */
        double covered = sweep(allocate(first), second, number[2]);
        printf("%f\n", covered / clock_s(CLOCK_THREAD_CPUTIME_ID));
    } else if (!strcmp(mode, "phases")) { /* MIB SECONDS SECONDS: a small loop, then a crawl */
        uint64_t *memory = allocate(first);
        sweep_pass = crawl_pass;
        sweep(memory, 1, number[1]);
        double covered = sweep(memory, first, number[2]);
        printf("%f\n", covered / clock_s(CLOCK_THREAD_CPUTIME_ID));
    } else if (!strcmp(mode, "passes")) { /* MIB COUNT: prints the seconds spent allocating */
        double start = clock_s(CLOCK_MONOTONIC);
        uint64_t *memory = allocate(first);
        printf("%f\n", clock_s(CLOCK_MONOTONIC) - start);
        for (size_t i = 0; i < second; i++)
            pass(memory, first);
    } else if (!strcmp(mode, "share")) { /* MIB WORKERS SECONDS */
        share(first, second, number[2]);
    } else if (!strcmp(mode, "threads") && first <= MAX_THREADS) { /* COUNT SECONDS */
        threads(first, number[1]);
    } else if (!strcmp(mode, "crowd")) { /* COUNT */
        crowd(first);
    } else if (!strcmp(mode, "stack")) { /* MIB IN_THREAD */
        stack(first, second != 0);
    } else if (!strcmp(mode, "reserve")) { /* GIB MIB */
        return reserve(first, second);
    } else if (!strcmp(mode, "fragile")) {
        return crash_under_valgrind();
    } else if (!strcmp(mode, "calls")) { /* PLAIN FUTEXES */
        calls(first, second);
    } else if (!strcmp(mode, "compute")) { /* MILLIONS */
        compute(first);
    } else if (!strcmp(mode, "ordered") || !strcmp(mode, "random")) { /* MIB COUNT */
        visit(first, second, !strcmp(mode, "random"));
    } else if (!strcmp(mode, "histogram")) { /* COUNT */
        histogram(first);
    } else if (!strcmp(mode, "weigh")) { /* COUNT */
        weigh(first);
    } else if (!strcmp(mode, "straddle")) { /* MIB */
        straddle(first);
    } else if (!strcmp(mode, "resume")) {
        return resume();
    } else if (!strcmp(mode, "avx512")) {
        wide_instruction();
    } else if (!strcmp(mode, "io")) { /* ROUNDS */
        io(first);
    } else {
        return 2;
    }
    return 0;
}
