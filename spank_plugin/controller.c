/* job_submit_tee.so: hands each submission to the core and applies its answer. */
#include "daemon.h"

#include <errno.h>
#include <limits.h>
#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char plugin_name[] = "teesched";
const char plugin_type[] = "job_submit/tee";
const uint32_t plugin_version = SLURM_VERSION_NUMBER;

/* Slurm frees a job's strings with its own allocator, which it exports but does not declare. */
extern char *slurm_xstrdup(const char *text);
extern void slurm_xstrfmtcat(char **text, const char *format, ...);
extern void slurm_xfree(void **item);
extern void *slurm_xrecalloc(void **item, size_t count, size_t size, bool clear, bool may_fail,
                             const char *file, int line, const char *function);
extern slurm_conf_t slurm_conf;
/* slurmctld's own, which the locks that are held around job_submit keep still. */
extern char *default_part_name __attribute__((weak));

#define STATE_DIR_BYTES (PATH_MAX + sizeof("/teesched"))

static uint32_t given(uint32_t value)
{
    return value == NO_VAL ? 0 : value;
}

static uint32_t given16(uint16_t value)
{
    return value == NO_VAL16 ? 0 : value;
}

static struct teesched_submission describe(const job_desc_msg_t *desc)
{
    const bool has_memory = desc->pn_min_memory != NO_VAL64;
    const bool cron = (desc->bitflags & CRON_JOB) != 0;

    return (struct teesched_submission)
    {
        .name = desc->name, .account = desc->account, .partition = desc->partition,
        .features = desc->features, .prefer = desc->prefer,
        .default_partition = &default_part_name != NULL ? default_part_name : NULL,
        .qos = desc->qos, .reservation = desc->reservation, .nodes = desc->req_nodes,
        .excluded = desc->exc_nodes, .origin = desc->alloc_node, .array = desc->array_inx,
        .burst_buffer = desc->burst_buffer, .begin = desc->begin_time, .deadline = desc->deadline,
        .script = desc->script, .container = desc->container, .submit_line = desc->submit_line,
        .tres_per_node = desc->tres_per_node,
        .other_tres = {desc->tres_per_job, desc->tres_per_socket, desc->tres_per_task},
        .argv = (const teesched_text *)desc->argv, .argc = desc->argc,
        .environment = (const teesched_text *)desc->environment, .environment_size = desc->env_size,
        .spank_env = (const teesched_text *)desc->spank_job_env,
        .spank_env_size = desc->spank_job_env_size, .uid = desc->user_id, .gid = desc->group_id,
        .time_limit_min = desc->time_limit == 0 ? INFINITE : given(desc->time_limit),
        .least_time_min = given(desc->time_min), .min_nodes = given(desc->min_nodes),
        .max_nodes = given(desc->max_nodes), .min_cpus = given(desc->min_cpus),
        .min_node_cpus = given16(desc->pn_min_cpus), .signal = desc->warn_signal,
        .signals_script = (desc->warn_flags & KILL_JOB_BATCH) != 0, .tasks = given(desc->num_tasks),
        .tasks_per_node = given16(desc->ntasks_per_node), .overcommit = desc->overcommit == 1,
        .no_kill = desc->kill_on_node_fail == 0, .cpus_per_task = given16(desc->cpus_per_task),
        .spreads = (desc->bitflags & SPREAD_JOB) != 0, .has_memory = has_memory,
        .memory_per_cpu = has_memory && (desc->pn_min_memory & MEM_PER_CPU) != 0,
        .memory = desc->pn_min_memory & ~MEM_PER_CPU,
        /* scrontab and a federation's siblings leave the offset at 0. */
            .heterogeneous =
                desc->het_job_offset != NO_VAL && !cron && desc->fed_siblings_viable == 0,
        .cron = cron, .exclusive = desc->shared == JOB_SHARED_NONE,
        .held = desc->priority == 0 || desc->dependency != NULL,
#ifdef EXTERNAL_JOB
        .external = (desc->bitflags & EXTERNAL_JOB) != 0,
#endif
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
        .shrinks = given16(desc->mem_update_margin) != 0,
#endif
    };
}

static void replace(char **field, const char *value)
{
    slurm_xfree((void **)field);
    *field = slurm_xstrdup(value);
}

/* An earlier job_submit plugin may have written to the field. */
static void append(char **field, const char *separator, const char *value)
{
    slurm_xstrfmtcat(field, "%s%s", *field ? separator : "", value);
}

/* Removes "NAME=" from the SPANK environment, in both of the spellings that reach the prolog. */
static void strip(job_desc_msg_t *desc, const char *name)
{
    static const char alias[] = "SPANK_";
    uint32_t kept = 0;

    for (uint32_t i = 0; i < desc->spank_job_env_size; i++) {
        char *entry = desc->spank_job_env[i];
        const char *plain = entry ? entry : "";

        desc->spank_job_env[i] = NULL;
        if (strncmp(plain, alias, strlen(alias)) == 0)
            plain += strlen(alias);
        /* Slurm itself ends a name at its '=', and would take a bare name as that name. */
        const size_t length = strcspn(plain, "=");
        if (entry == NULL || (length == strlen(name) && strncmp(plain, name, length) == 0))
            slurm_xfree((void **)&entry);
        else
            desc->spank_job_env[kept++] = entry;
    }
    desc->spank_job_env_size = kept;
}

static void replace_environment(job_desc_msg_t *desc, char *const entries[], uint32_t count)
{
    for (uint32_t i = 0; i < desc->env_size; i++)
        slurm_xfree((void **)&desc->environment[i]);
    slurm_xrecalloc((void **)&desc->environment, count + 1, sizeof(char *), true, false, __FILE__,
                    __LINE__, __func__);
    for (uint32_t i = 0; i < count; i++)
        desc->environment[i] = slurm_xstrdup(entries[i]);
    desc->env_size = count;
}

/* Accounting keeps one text for each hash, and took the hash before the text was changed. */
static void mark_changed(slurm_hash_t *hash)
{
    hash->hash[0] ^= 1U;
}

static void apply(job_desc_msg_t *desc, const struct teesched_route *route)
{
    replace(&desc->partition, route->partition);
    replace(&desc->features, route->features);
    replace(&desc->tres_per_node, route->tres_per_node);
    replace(&desc->script, route->script);
    mark_changed(&desc->script_hash);
    if (route->environment != NULL) {
        replace_environment(desc, route->environment, route->environment_size);
        mark_changed(&desc->env_hash);
    }
    /* A federation would offer its other clusters the request as the client sent it. */
    replace(&desc->clusters, slurm_conf.cluster_name);
    append(&desc->admin_comment, "; ", route->admin_comment);
    desc->time_limit = route->time_limit_min;
    if (route->least_time_min != 0)
        desc->time_min = route->least_time_min;
    desc->pn_min_memory = route->memory | (route->memory_per_cpu ? MEM_PER_CPU : 0);
    /* Left to itself, Slurm would raise the CPUs of each task too. */
    if (route->cpus != 0)
        desc->pn_min_cpus = route->cpus < NO_VAL16 ? (uint16_t)route->cpus : NO_VAL16 - 1;
    if (route->tasks != 0)
        desc->num_tasks = route->tasks;
    desc->min_nodes = route->min_nodes;
    desc->max_nodes = route->max_nodes;

    /* Room for the decision and for the NULL that ends the list. */
    slurm_xrecalloc((void **)&desc->spank_job_env, desc->spank_job_env_size + 2, sizeof(char *),
                    true, false, __FILE__, __LINE__, __func__);
    slurm_xstrfmtcat(&desc->spank_job_env[desc->spank_job_env_size++], "TEESCHED_DECISION=%s",
                     route->credential);
}

/* The core copies its answer with malloc, which can fail. */
static bool is_whole(const struct teesched_route *route, const struct teesched_submission *job)
{
    for (uint32_t i = 0; i < route->environment_size; i++) {
        if (route->environment[i] == NULL)
            return false;
    }
    return route->partition && route->admin_comment && route->credential &&
           (route->script || !job->script);
}

/* The result lasts until state_dir does. */
static struct teesched_daemon controller(char state_dir[static STATE_DIR_BYTES])
{
    snprintf(state_dir, STATE_DIR_BYTES, "%.*s/teesched", PATH_MAX, slurm_conf.state_save_location);
    return tee_daemon(getenv("TEESCHED_CONFIG"), state_dir);
}

int job_submit(job_desc_msg_t *desc, uint32_t submit_uid, char **err_msg)
{
    char state_dir[STATE_DIR_BYTES];
    struct teesched_route route = {0};

    (void)submit_uid;
    const struct teesched_daemon daemon = controller(state_dir);
    const struct teesched_submission job = describe(desc);
    enum teesched_action action = teesched_submit(&daemon, &job, &route);

    strip(desc, "TEESCHED_DECISION");
    strip(desc, "TEESCHED_PROFILE");
    if (action == TEESCHED_ACTION_LAUNCH && !is_whole(&route, &job))
        action = TEESCHED_ACTION_REFUSE;
    if (action == TEESCHED_ACTION_LAUNCH)
        apply(desc, &route);
    if (route.message && err_msg)
        append(err_msg, "\n", route.message);

    free(route.message);
    free(route.partition);
    free(route.features);
    free(route.tres_per_node);
    free(route.admin_comment);
    free(route.credential);
    free(route.script);
    teesched_free_list(route.environment, route.environment_size);
    return action == TEESCHED_ACTION_REFUSE ? ESLURM_NOT_SUPPORTED : SLURM_SUCCESS;
}

/* Public headers do not show whether the job being changed is tagged, so the node checks the
 * result instead. Slurm 23.02 added a fourth argument, which need not be named to be ignored. */
int job_modify(job_desc_msg_t *desc, void *job, uint32_t submit_uid)
{
    (void)desc;
    (void)job;
    (void)submit_uid;
    /* For a job without an association, slurmctld takes errno as the result of a change of
     * partition or account. An earlier request on this thread may have left one. */
    errno = 0;
    return SLURM_SUCCESS;
}

int init(void)
{
    char state_dir[STATE_DIR_BYTES];
    const struct teesched_daemon daemon = controller(state_dir);

    teesched_start_controller(&daemon);
    return SLURM_SUCCESS;
}

int fini(void)
{
    teesched_flush();
    return SLURM_SUCCESS;
}
