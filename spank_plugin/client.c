#include "contexts.h"
#include "options.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int send_value(spank_t spank, const char *name, const char *value)
{
    if (value == NULL || spank_job_control_setenv(spank, name, value, 1) == ESPANK_SUCCESS)
        return 0;
    slurm_error("teesched: cannot pass %s to the controller; tell your administrator", name);
    return -1;
}

/* A bad profile must not fail an untagged job, and only the controller knows which those are. */
static int send_profile(spank_t spank, const char *file_or_name)
{
    char *json = NULL, *error = NULL;

    teesched_read_profile(file_or_name, &json, &error);
    const int status = send_value(spank, "TEESCHED_PROFILE", json) |
                       send_value(spank, "TEESCHED_PROFILE_ERROR", error);
    free(json);
    free(error);
    return status;
}

static int send_record(spank_t spank, const char *file_or_name)
{
    char *path = NULL, *error = NULL;
    int status = -1;

    teesched_locate_record(file_or_name, &path, &error);
    if (path != NULL)
        status = send_value(spank, "TEESCHED_RECORD", path);
    else
        slurm_error("teesched: --tee-record: %s", error ? error : "out of memory");
    free(path);
    free(error);
    return status;
}

/* The command's own options, and Slurm's way of asking about one. No header declares them. */
extern char opt[] __attribute__((weak));
extern bool slurm_option_isset(void *options, const char *name) __attribute__((weak));
extern char *slurm_option_get(void *options, const char *name) __attribute__((weak));

/* For an sbatch that runs on a guest's behalf. Another cluster might leave its job unprotected. */
static int send_origin(spank_t spank)
{
    const char *own_cluster = getenv("TEESCHED_FROM_GUEST");

    if (own_cluster == NULL)
        return 0;
    if (&opt == NULL || &slurm_option_get == NULL) {
        slurm_error("teesched: this Slurm's sbatch cannot be used in a guest; submit from outside");
        return -1;
    }
    const char *asked = slurm_option_get(opt, "clusters");
    if (asked != NULL && strcasecmp(asked, own_cluster) != 0) {
        slurm_error("teesched: a guest submits only to its own cluster, not to %s; "
                    "leave out --clusters, and unset SLURM_CLUSTERS",
                    asked);
        return -1;
    }
    /* It is the node's. The job gets the guest's, which is held under another name. */
    unsetenv("PATH");
    return send_value(spank, "TEESCHED_FROM_GUEST", "1");
}

static bool is_given(const char *option)
{
    return &opt != NULL && &slurm_option_isset != NULL && slurm_option_isset(opt, option);
}

/* Whether this is an salloc that starts a shell: getopt left no words for a command. */
static bool starts_a_shell(void)
{
    return strcmp(program_invocation_short_name, "salloc") == 0 && !is_given("no-shell") &&
           (size_t)optind >= teesched_argument_count();
}

int tee_client_send(spank_t spank)
{
    if (send_origin(spank) < 0)
        return -1;
    /* A node cannot see srun's own options. Variables with this prefix always reach it. */
    if (spank_context() == S_CTX_LOCAL && teesched_step_joins())
        setenv(TEE_JOINS, "1", 1);
    if (tee_option(TEE_PROFILE) && send_profile(spank, tee_option(TEE_PROFILE)) < 0)
        return -1;
    if (tee_option(TEE_RECORD) && send_record(spank, tee_option(TEE_RECORD)) < 0)
        return -1;
    /* --export=NONE keeps this variable from the controller, and srun never sends it. */
    const char *inherited = getenv("TEESCHED_LEVEL");

    return send_value(spank, "TEESCHED_LEVELS", tee_option(TEE_LEVELS)) |
           send_value(spank, "TEESCHED_INHERITED", inherited && *inherited ? inherited : NULL) |
           send_value(spank, "TEESCHED_MAX_SLOWDOWN", tee_option(TEE_MAX_SLOWDOWN)) |
           send_value(spank, "TEESCHED_ON_PLATFORM", tee_option(TEE_PLATFORM)) |
           send_value(spank, "TEESCHED_TEST_ONLY", is_given("test-only") ? "1" : NULL) |
           send_value(spank, "TEESCHED_SHELL", starts_a_shell() ? "1" : NULL) |
           send_value(spank, "TEESCHED_STEPS_ONLY", is_given("no-shell") ? "1" : NULL) |
           send_value(spank, "TEESCHED_PORTS", tee_option(TEE_PORTS)) |
           send_value(spank, "TEESCHED_KEEP_TIME", tee_option(TEE_KEEP_TIME));
}
