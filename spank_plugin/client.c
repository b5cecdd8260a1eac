#include "contexts.h"
#include "options.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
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
    /* A step's node compares this with the path that its job was given. */
    if (status == 0 && spank_context() == S_CTX_LOCAL)
        status = setenv(TEE_STEP_RECORD, path, 1);
    free(path);
    free(error);
    return status;
}

/* The command's own options, and Slurm's ways of asking about one. No header declares them. */
extern char opt[] __attribute__((weak));
extern bool slurm_option_isset(void *options, const char *name) __attribute__((weak));
extern char *slurm_option_get(void *options, const char *name) __attribute__((weak));
extern void slurm_xfree(void **item);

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

/* Returns NULL, or an option's value for slurm_xfree. */
static char *value_of(const char *option)
{
    return &slurm_option_get != NULL && is_given(option) ? slurm_option_get(opt, option) : NULL;
}

/* Whether srun has a --wait, which may be the site's WaitTime. */
static bool waits(void)
{
    if (spank_context() != S_CTX_LOCAL || &opt == NULL || &slurm_option_get == NULL)
        return false;
    char *seconds = slurm_option_get(opt, "wait");
    const bool has_one = seconds != NULL && strtol(seconds, NULL, 10) > 0;

    slurm_xfree((void **)&seconds);
    return has_one;
}

static enum teesched_client client(void)
{
    if (spank_context() == S_CTX_LOCAL)
        return TEESCHED_CLIENT_SRUN;
    return strcmp(program_invocation_short_name, "salloc") == 0 ? TEESCHED_CLIENT_SALLOC
                                                                : TEESCHED_CLIENT_SBATCH;
}

/* The tasks of an array know each other by this, and which of two arrays is the newer. */
static int send_time(spank_t spank)
{
    struct timespec now;
    char text[32];

    if (client() != TEESCHED_CLIENT_SBATCH || clock_gettime(CLOCK_REALTIME, &now) < 0)
        return 0;
    snprintf(text, sizeof(text), "%lld%03ld", (long long)now.tv_sec, now.tv_nsec / 1000000);
    return send_value(spank, "TEESCHED_SUBMITTED_MS", text);
}

static bool read_command(const struct teesched_daemon *host, struct teesched_reading *reading)
{
    char *folder = value_of("chdir"), *wrap = value_of("wrap"), *exported = value_of("export");
    char *input = value_of("input"), *propagate = value_of("propagate");
    const struct teesched_command_line line = {
        .chdir = folder,
        .wrap = wrap,
        .export_list = exported,
        .input = input,
        .propagate = propagate,
        .levels = tee_option(TEE_LEVELS),
        .options_end = (size_t)optind,
        .client = client(),
        .export_file = is_given("export-file"),
        .user_env = is_given("get-user-env"),
        .multi_prog = is_given("multi-prog"),
        .no_shell = is_given("no-shell"),
        .quiet = is_given("quiet"),
        .interactive_step = host->settings.interactive_step,
    };
    const bool is_read = teesched_read_command(&line, reading);

    slurm_xfree((void **)&folder);
    slurm_xfree((void **)&wrap);
    slurm_xfree((void **)&exported);
    slurm_xfree((void **)&input);
    slurm_xfree((void **)&propagate);
    return is_read;
}

/* For what describes this command alone. Slurm would pass on the value of the job around it. */
static int replace_value(spank_t spank, const char *name, const char *value)
{
    spank_job_control_unsetenv(spank, name);
    return send_value(spank, name, value);
}

/* A step never reaches the controller's plugin, and its node sees only the last --tee. But
 * variables that start with SLURM_ always reach it. Each component of a heterogeneous step adds its
 * own. */
static int tell_node(const char *name, const char *value)
{
    const char *earlier = getenv(name);
    char *all = NULL;

    if (value == NULL || spank_context() != S_CTX_LOCAL)
        return 0;
    if (asprintf(&all, "%s%s%s", earlier ? earlier : "", earlier ? "," : "", value) < 0)
        return -1;
    const int status = setenv(name, all, 1);
    free(all);
    return status;
}

static int send_command(spank_t spank, const struct teesched_daemon *host)
{
    struct teesched_reading read = {0};

    if (!read_command(host, &read)) {
        slurm_error(
            "teesched: cannot tell whether this command asks for a level; please report it");
        return -1;
    }
    if (read.notice != NULL)
        dprintf(STDERR_FILENO, "salloc: teesched: %s\n", read.notice);
    const int status =
        send_value(spank, "TEESCHED_LEVELS", read.levels) |
        replace_value(spank, "TEESCHED_MISPLACED", read.misplaced) |
        replace_value(spank, "TEESCHED_KEEPS_ARGUMENTS", read.keeps_arguments ? "1" : NULL) |
        replace_value(spank, "TEESCHED_FEEDING", read.feeding) |
        replace_value(spank, "TEESCHED_NATIVE", read.native) |
        replace_value(spank, "TEESCHED_SHELL", read.is_bare ? "1" : NULL) |
        replace_value(spank, "TEESCHED_STEPS_ONLY", read.steps_only ? "1" : NULL) |
        tell_node(TEE_STEP_LEVELS, read.levels) | tell_node(TEE_MISPLACED, read.misplaced) |
        tell_node(TEE_LATE_OPTION, is_given("task-prolog") || is_given("multi-prog") ? "1" : NULL) |
        tell_node(TEE_WAITS, waits() ? "1" : NULL) |
        tell_node(TEE_JOINS, teesched_step_joins() ? "1" : NULL);

    free(read.levels);
    free(read.misplaced);
    free(read.feeding);
    free(read.native);
    free(read.notice);
    return status;
}

int tee_client_send(spank_t spank, const struct teesched_daemon *host)
{
    if (send_origin(spank) < 0 || send_command(spank, host) < 0)
        return -1;
    if (tee_option(TEE_PROFILE) && send_profile(spank, tee_option(TEE_PROFILE)) < 0)
        return -1;
    if (tee_option(TEE_RECORD) &&
        (send_record(spank, tee_option(TEE_RECORD)) | send_time(spank)) < 0)
        return -1;
    return send_value(spank, "TEESCHED_MAX_SLOWDOWN", tee_option(TEE_MAX_SLOWDOWN)) |
           send_value(spank, "TEESCHED_ON_PLATFORM", tee_option(TEE_PLATFORM)) |
           send_value(spank, "TEESCHED_TEST_ONLY", is_given("test-only") ? "1" : NULL) |
           send_value(spank, "TEESCHED_PORTS", tee_option(TEE_PORTS)) |
           send_value(spank, "TEESCHED_KEEP_TIME", tee_option(TEE_KEEP_TIME));
}
