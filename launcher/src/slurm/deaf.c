/* Preloaded into the srun of the launcher's own steps, which is among the batch script's processes.
 * It would take the job's SIGTERM for an order to kill its step, and pass other signals on twice.
 * Before Slurm 26.05 it waits for signals with sigwait(), and since then it sets handlers.
 */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

int real_sigaction(int sig, const struct sigaction *act,
                   struct sigaction *oact) __asm__("__sigaction");

static int is_own(int number)
{
    return number == SIGALRM || number == SIGCHLD || number == SIGPIPE;
}

int sigaction(int sig, const struct sigaction *act, struct sigaction *oact)
{
    return real_sigaction(sig, is_own(sig) ? act : NULL, oact);
}

int sigwait(const sigset_t *set, int *sig)
{
    siginfo_t info;

    do {
        *sig = sigwaitinfo(set, &info);
    } while (*sig < 0 ? errno == EINTR : !is_own(*sig) && info.si_pid != getpid());
    return *sig < 0 ? errno : 0;
}

__attribute__((constructor)) static void start(void)
{
    const struct sigaction ignore = {.sa_handler = SIG_IGN};

    for (int number = 1; number < NSIG; number++) {
        (void)real_sigaction(number, is_own(number) ? NULL : &ignore, NULL);
    }
    (void)unsetenv("LD_PRELOAD");
}
