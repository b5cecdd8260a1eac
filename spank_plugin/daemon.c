#include "daemon.h"

#include <munge.h>
#include <slurm/slurm.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Every Slurm program has this, and its type is public. Slurm only loads plugins of its own
 * release, so the layout agrees. Weak, so that a client that hides it still loads the plugin. */
extern slurm_conf_t slurm_conf __attribute__((weak));

static void log_error(const char *message)
{
    slurm_error("teesched: %s", message);
}

#define MAX_HOSTS 65536

static char *hosts(const char *ranges)
{
    /* The list's type was renamed in Slurm 23.11. */
    void *list = slurm_hostlist_create(ranges);
    char *names = NULL, *name = NULL;
    size_t length = 0;

    if (list == NULL)
        return NULL;
    FILE *text = slurm_hostlist_count(list) <= MAX_HOSTS ? open_memstream(&names, &length) : NULL;
    while (text != NULL && (name = slurm_hostlist_shift(list)) != NULL) {
        fprintf(text, "%s,", name);
        free(name);
    }
    if (text != NULL)
        fclose(text);
    slurm_hostlist_destroy(list);
    return names;
}

static munge_err_t open_context(const char *socket, munge_ctx_t *context)
{
    *context = munge_ctx_create();
    if (*context == NULL)
        return EMUNGE_NO_MEMORY;
    return socket ? munge_ctx_set(*context, MUNGE_OPT_SOCKET, socket) : EMUNGE_SUCCESS;
}

static const char *close_context(munge_ctx_t context, munge_err_t error)
{
    if (context != NULL)
        munge_ctx_destroy(context);
    return error == EMUNGE_SUCCESS ? NULL : munge_strerror(error);
}

static const char *sign(const char *socket, const char *payload, char **credential)
{
    munge_ctx_t context = NULL;
    munge_err_t error = open_context(socket, &context);

    if (error == EMUNGE_SUCCESS)
        error = munge_encode(credential, context, payload, (int)strlen(payload));
    return close_context(context, error);
}

static const char *verify(const char *socket, const char *credential, char **payload,
                          uint32_t *signer)
{
    munge_ctx_t context = NULL;
    munge_err_t error = open_context(socket, &context);
    int length = 0;

    /* munge terminates the payload. */
    if (error == EMUNGE_SUCCESS)
        error = munge_decode(credential, context, (void **)payload, &length, signer, NULL);
    /* These three come after the signature has been checked. A job may wait far longer than
     * munge's one-hour limit, and arrays and requeues use one decision many times. */
    if (error == EMUNGE_CRED_EXPIRED || error == EMUNGE_CRED_REPLAYED ||
        error == EMUNGE_CRED_REWOUND)
        error = EMUNGE_SUCCESS;
    return close_context(context, error);
}

static uint64_t memory(uint64_t setting, bool per_cpu)
{
    const bool is_set = setting != NO_VAL64 && setting != INFINITE64;

    return is_set && ((setting & MEM_PER_CPU) != 0) == per_cpu ? setting & ~MEM_PER_CPU : 0;
}

static struct teesched_settings settings(void)
{
    const char *launch = slurm_conf.launch_params;

    return (struct teesched_settings){
        .default_mem_per_cpu = memory(slurm_conf.def_mem_per_cpu, true),
        .default_mem_per_node = memory(slurm_conf.def_mem_per_cpu, false),
        .max_mem_per_cpu = memory(slurm_conf.max_mem_per_cpu, true),
        .max_array_size = slurm_conf.max_array_sz,
        .prolog_at_alloc = (slurm_conf.prolog_flags & PROLOG_FLAG_ALLOC) != 0,
#ifdef PROLOG_FLAG_RUN_IN_JOB
        .prolog_in_job = (slurm_conf.prolog_flags & PROLOG_FLAG_RUN_IN_JOB) != 0,
#endif
        .burst_buffers = slurm_conf.bb_type != NULL,
        .interactive_step = launch != NULL && strstr(launch, "use_interactive_step") != NULL,
    };
}

struct teesched_daemon tee_daemon(const char *config, const char *state_dir)
{
    struct teesched_daemon daemon = {
        .config = config,
        .state_dir = state_dir,
        .gres_prefix = SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(23, 11, 0) ? "gres/" : "gres:",
        .log = log_error,
        .hosts = hosts,
        .sign = sign,
        .verify = verify,
    };

    if (&slurm_conf != NULL) {
        /* Newer slurmstepds get their settings from slurmd, and the file's name only here. */
        daemon.slurm_conf = slurm_conf.slurm_conf ? slurm_conf.slurm_conf : getenv("SLURM_CONF");
        daemon.cluster = slurm_conf.cluster_name;
        daemon.auth_info = slurm_conf.authinfo;
        daemon.slurm_uid = slurm_conf.slurm_user_id;
        daemon.settings = settings();
    }
    return daemon;
}
