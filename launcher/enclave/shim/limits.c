/* Resource limits, of which Gramine enforces few. */
#include <sys/resource.h>

#include "shim.h"

/* Gramine's own limit must cover the shim's descriptors. The program is shown the one that it set.
 */
static long limit_descriptors(const struct rlimit *new, struct rlimit *old)
{
    const rlim_t least = FIRST_RESERVED + RESERVED_COUNT;
    const struct rlimit shown = {carried.descriptor_limit[0], carried.descriptor_limit[1]};
    struct rlimit wanted = {0, 0}, real = {0, 0};
    if (new) {
        wanted = *new;
        real.rlim_cur = wanted.rlim_cur < least ? least : wanted.rlim_cur;
        real.rlim_max = wanted.rlim_max < least ? least : wanted.rlim_max;
    }
    long result = GRAMINE(SYS_prlimit64, 0, RLIMIT_NOFILE, new ? &real : NULL, old);
    if (!result && old && shown.rlim_max)
        *old = shown;
    if (!result && new) {
        carried.descriptor_limit[0] = wanted.rlim_cur;
        carried.descriptor_limit[1] = wanted.rlim_max;
    }
    return result;
}

/* getrlimit, setrlimit or prlimit64, on the process itself. */
long limit_resource(struct Call *call)
{
    const long *a = call->args;
    struct Call limit = {.number = SYS_prlimit64, .args = {0, a[1], a[2], a[3]}};
    if (call->number != SYS_prlimit64) {
        limit.args[1] = a[0];
        limit.args[2] = call->number == SYS_setrlimit ? a[1] : 0;
        limit.args[3] = call->number == SYS_getrlimit ? a[1] : 0;
    }
    const struct rlimit *new = pointer(limit.args[2]);
    switch ((int)limit.args[1]) {
    case RLIMIT_FSIZE:
        end_leases();
        return forward(&limit, 0);
    case RLIMIT_NOFILE:
        return limit_descriptors(new, pointer(limit.args[3]));
    case RLIMIT_CPU:
    case RLIMIT_AS:
        if (new &&new->rlim_cur != RLIM_INFINITY)
            stop(LACK_LIMIT);
        __attribute__((fallthrough));
    default:
        return pass_on(&limit);
    }
}
