/* Preloaded, this gives any kernel the prctl that disables speculative store bypass, and a CPU on
 * which that makes usleep, which here spins, take three times as long. */
#include <stdarg.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int prctl(int option, ...)
{
    va_list rest;
    va_start(rest, option);
    unsigned long first = va_arg(rest, unsigned long);
    unsigned long second = va_arg(rest, unsigned long);
    va_end(rest);
    if (option == PR_GET_SPECULATION_CTRL && first == PR_SPEC_STORE_BYPASS)
        return getenv("NO_SSBD_CONTROL") ? PR_SPEC_ENABLE : PR_SPEC_PRCTL | PR_SPEC_ENABLE;
    if (option == PR_SET_SPECULATION_CTRL && first == PR_SPEC_STORE_BYPASS)
        return second == PR_SPEC_DISABLE ? setenv("BYPASS_DISABLED", "1", 1) : -1;
    return (int)syscall(SYS_prctl, option, first, second, 0UL, 0UL);
}

int usleep(useconds_t useconds)
{
    long total = (long)useconds * (getenv("BYPASS_DISABLED") ? 3 : 1);
    for (clock_t end = clock() + total; clock() < end;)
        continue;
    return 0;
}
