#include "daemon.h"

#include <munge.h>
#include <slurm/slurm.h>
#include <slurm/spank.h>
#include <stdlib.h>
#include <string.h>

/* Every Slurm program has this, and its type is public. Slurm only loads plugins of its own
 * release, so the layout agrees. Weak, so that a client that hides it still loads the plugin. */
extern slurm_conf_t slurm_conf __attribute__((weak));

static void log_error(const char *message)
{
    slurm_error("teesched: %s", message);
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

struct teesched_daemon tee_daemon(const char *config, const char *state_dir)
{
    struct teesched_daemon daemon = {
        .config = config,
        .state_dir = state_dir,
        .gres_prefix = SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(23, 11, 0) ? "gres/" : "gres:",
        .log = log_error,
        .sign = sign,
        .verify = verify,
    };

    if (&slurm_conf != NULL) {
        /* Newer slurmstepds get their settings from slurmd, and the file's name only here. */
        daemon.slurm_conf = slurm_conf.slurm_conf ? slurm_conf.slurm_conf : getenv("SLURM_CONF");
        daemon.cluster = slurm_conf.cluster_name;
        daemon.auth_info = slurm_conf.authinfo;
        daemon.slurm_uid = slurm_conf.slurm_user_id;
        daemon.prolog_at_alloc = (slurm_conf.prolog_flags & PROLOG_FLAG_ALLOC) != 0;
    }
    return daemon;
}
