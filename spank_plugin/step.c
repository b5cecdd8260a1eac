#include "contexts.h"
#include "options.h"

#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <slurm/slurm.h>
#include <slurm/slurmdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Slurm exports options to the job. These describe this job alone, not those that it submits. */
static const char *const not_inherited[] = {
    "SLURM_SPANK__SLURM_SPANK_OPTION_tee_tee_profile",
    "SLURM_SPANK__SLURM_SPANK_OPTION_tee_tee_record",
    "SLURM_SPANK__SLURM_SPANK_OPTION_tee_tee_keep_time",
    "SLURM_SPANK__SLURM_SPANK_OPTION_tee_tee_platform",
    "SLURM_SPANK__SLURM_SPANK_OPTION_tee_tee_port",
    "SLURM_SPANK_TEESCHED_FROM_GUEST",
    "SLURM_SPANK_TEESCHED_ON_PLATFORM",
    "SLURM_SPANK_TEESCHED_PORTS",
    "SLURM_SPANK_TEESCHED_PROFILE",
    "SLURM_SPANK_TEESCHED_PROFILE_ERROR",
    "SLURM_SPANK_TEESCHED_RECORD",
    "SLURM_SPANK_TEESCHED_SUBMITTED_MS",
    "SLURM_SPANK_TEESCHED_KEEP_TIME",
    "SLURM_SPANK_TEESCHED_KEEPS_ARGUMENTS",
    "SLURM_SPANK_TEESCHED_MISPLACED",
    "SLURM_SPANK_TEESCHED_NATIVE",
    TEE_JOINS,
    TEE_WAITS,
    TEE_STEP_LEVELS,
    TEE_STEP_RECORD,
    TEE_MISPLACED,
    TEE_LATE_OPTION,
};

#define LIST_BYTES 16384
#define PYXIS "_SLURM_SPANK_OPTION_pyxis_container_"

static struct teesched_plan *plan;
/* The extern step only holds the allocation; it runs nothing of the user's. */
static bool is_extern;
static bool in_container;

/* The launcher and the profiler are installed beside this plugin. The caller frees the path. */
static char *own_path(void)
{
    Dl_info self;

    return dladdr(&plan, &self) ? realpath(self.dli_fname, NULL) : NULL;
}

static int load_job(job_info_msg_t **jobs, uint32_t job_id)
{
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
    slurm_step_id_t id = SLURM_STEP_ID_INITIALIZER;

    id.job_id = job_id;
    return slurm_load_job(jobs, id, SHOW_ALL);
#else
    return slurm_load_job(jobs, job_id, SHOW_ALL);
#endif
}

static uint32_t id_of(const slurm_job_info_t *job)
{
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(25, 11, 0)
    return job->step_id.job_id;
#else
    return job->job_id;
#endif
}

/* Returns an account's parent from malloc, "" if it has none, or NULL if the controller is silent.
 */
static char *parent_of(const char *account)
{
    assoc_mgr_info_request_msg_t request = {.acct_list = slurm_list_create(NULL),
                                            .user_list = slurm_list_create(NULL),
                                            .flags = ASSOC_MGR_INFO_FLAG_ASSOC};
    assoc_mgr_info_msg_t *answer = NULL;
    char *parent = NULL;

    slurm_list_append(request.acct_list, (void *)account);
    /* No user has this name, which leaves the account's own association. */
    slurm_list_append(request.user_list, "/");
    if (slurm_load_assoc_mgr_info(&request, &answer) == SLURM_SUCCESS && answer != NULL) {
        slurmdb_assoc_rec_t *own = answer->assoc_list ? slurm_list_pop(answer->assoc_list) : NULL;

        parent = strdup(own && own->parent_acct ? own->parent_acct : "");
        slurmdb_destroy_assoc_rec(own);
        slurm_free_assoc_mgr_info_msg(answer);
    }
    slurm_list_destroy(request.acct_list);
    slurm_list_destroy(request.user_list);
    return parent;
}

/* A job can exit with any code, so only its AdminComment can tell an audit that nothing ran. */
static void record_refusal(const slurm_job_info_t *job)
{
    const char *before = job->admin_comment ? job->admin_comment : "";
    char *refusal = teesched_refusal_comment(plan, id_of(job), job->submit_time,
                                             job->batch_flag != 0, job->num_nodes);
    job_desc_msg_t change;

    slurm_init_job_desc_msg(&change);
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(25, 11, 0)
    change.step_id.job_id = id_of(job);
#else
    change.job_id = id_of(job);
#endif
    if (refusal &&
        asprintf(&change.admin_comment, "%s%s%s", before, *before ? "; " : "", refusal) >= 0) {
        if (slurm_update_job(&change) != SLURM_SUCCESS)
            slurm_error("teesched: job %u's refusal is not on record: %m", id_of(job));
        free(change.admin_comment);
    }
    free(refusal);
}

/* For a job that has no verdict or is refused, and for a recorded step that seems to be an array's.
 * Any other costs the controller nothing. */
static void ask_controller(const struct teesched_daemon *daemon, const struct teesched_step *step)
{
    job_info_msg_t *jobs = NULL;

    if (load_job(&jobs, step->job_id) != SLURM_SUCCESS)
        return;
    /* An array's own id returns all of its tasks. */
    for (uint32_t i = 0; i < jobs->record_count; i++) {
        const slurm_job_info_t *job = &jobs->job_array[i];
        const struct teesched_job_info info = {
            job->admin_comment, job->account,
            job->partition,     job->prefer ? job->prefer : job->features,
            job->group_id,      job->num_nodes};

        if (id_of(job) != step->job_id)
            continue;
        if (plan == NULL)
            plan = teesched_plan_unrecorded(daemon, step, &info);
        if (plan == NULL)
            continue;
        teesched_confirm_array(plan, job->array_job_id, job->array_task_id);
        record_refusal(job);
    }
    slurm_free_job_info_msg(jobs);
}

static bool is_set(spank_t spank, const char *name)
{
    char value[2];

    return spank_getenv(spank, name, value, sizeof(value)) != ESPANK_ENV_NOEXIST;
}

/* Returns the variable, cut to the buffer, or NULL if it is not set. */
static const char *list_in(spank_t spank, const char *name, char buffer[static LIST_BYTES])
{
    const spank_err_t status = spank_getenv(spank, name, buffer, LIST_BYTES);

    return status == ESPANK_SUCCESS || status == ESPANK_NOSPACE ? buffer : NULL;
}

/* Leaves the count at 0 for a job that is no array's. Such a job still has the variables of an
 * array that submitted it, and Slurm's own answer is free of them only for a batch script. */
static void find_array(spank_t spank, struct teesched_step *step)
{
    char count[16];

    if (spank_get_item(spank, S_JOB_ARRAY_ID, &step->array_id) == ESPANK_SUCCESS &&
        spank_get_item(spank, S_JOB_ARRAY_TASK_ID, &step->array_index) == ESPANK_SUCCESS &&
        step->array_index != NO_VAL &&
        spank_getenv(spank, "SLURM_ARRAY_TASK_COUNT", count, sizeof(count)) == ESPANK_SUCCESS)
        step->array_count = (uint32_t)strtoul(count, NULL, 10);
}

void tee_step_begin(spank_t spank)
{
    in_container = is_set(spank, "SLURM_CONTAINER") || is_set(spank, PYXIS "image") ||
                   is_set(spank, PYXIS "name");
}

void tee_step_plan(spank_t spank, const struct teesched_daemon *daemon)
{
    char asked[LIST_BYTES], misplaced[LIST_BYTES], record[LIST_BYTES];
    struct teesched_step step = {
        .levels = tee_option(TEE_LEVELS),
        .asked = list_in(spank, TEE_STEP_LEVELS, asked),
        .misplaced = list_in(spank, TEE_MISPLACED, misplaced),
        .parent_of = parent_of,
        .platform = tee_option(TEE_PLATFORM),
        .record = tee_option(TEE_RECORD),
        .ports = tee_option(TEE_PORTS),
        .has_tmpdir = is_set(spank, "TMPDIR"),
        .joins = is_set(spank, TEE_JOINS),
        .waits = is_set(spank, TEE_WAITS),
        .in_container = in_container,
    };
    uint16_t cpus = 0;

    if (spank_get_item(spank, S_JOB_ID, &step.job_id) != ESPANK_SUCCESS ||
        spank_get_item(spank, S_JOB_STEPID, &step.step_id) != ESPANK_SUCCESS ||
        spank_get_item(spank, S_JOB_UID, &step.uid) != ESPANK_SUCCESS ||
        spank_get_item(spank, S_JOB_GID, &step.gid) != ESPANK_SUCCESS)
        return;
    is_extern = step.step_id == SLURM_EXTERN_CONT;
    if (is_extern)
        return;
    step.batch = step.step_id == SLURM_BATCH_SCRIPT;
    spank_get_item(spank, S_SLURM_RESTART_COUNT, &step.restarts);
    spank_get_item(spank, S_JOB_NCPUS, &cpus);
    spank_get_item(spank, step.batch ? S_JOB_ALLOC_MEM : S_STEP_ALLOC_MEM, &step.mem_mib);
    if (!step.batch)
        spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step.tasks);
    step.cpus = cpus;
    if (step.record != NULL && list_in(spank, TEE_STEP_RECORD, record) != NULL)
        step.record = record;
    find_array(spank, &step);

    char *path = own_path();
    step.program_dir = path ? dirname(path) : "/nonexistent";
    plan = teesched_plan(daemon, &step);
    if (plan == NULL || teesched_job_is_refused(plan) || teesched_doubts_array(plan))
        ask_controller(daemon, &step);
    free(path);
}

void tee_task_prepare(void)
{
    teesched_prepare_task(plan);
}

/* Puts the prefix before the task's command. Returns 0, or -1 with errno set. */
static int wrap(spank_t spank, char *const prefix[])
{
    int words = 0;

    while (prefix[words] != NULL)
        words++;
    errno = EINVAL;
    if (words == 0 || access(prefix[0], X_OK) < 0)
        return -1;
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(23, 11, 0)
    return spank_prepend_task_argv(spank, words, (const char **)prefix) == ESPANK_SUCCESS ? 0 : -1;
#else
    /* Changing argv in place would leave --multi-prog tasks unwrapped, so take over from Slurm. */
    int argc = 0;
    char **argv = NULL, **environment = NULL;
    const int status = tee_task_prolog(spank);

    if (status != 0) {
        slurm_error("TaskProlog failed status=%d", status);
        _exit(status);
    }
    if (spank_get_item(spank, S_JOB_ARGV, &argc, &argv) != ESPANK_SUCCESS ||
        spank_get_item(spank, S_JOB_ENV, &environment) != ESPANK_SUCCESS)
        return -1;
    char **command = calloc((size_t)words + (size_t)argc + 1, sizeof(char *));
    if (command == NULL)
        return -1;
    memcpy(command, prefix, (size_t)words * sizeof(char *));
    memcpy(command + words, argv, (size_t)argc * sizeof(char *));
    execve(prefix[0], command, environment);
    free(command);
    return -1;
#endif
}

void tee_task_start(spank_t spank)
{
    char *const *prefix = NULL;
    char *reason = NULL;
    uint32_t task = 0;

    if (is_extern)
        return;
    /* Before 23.11, wrapping a task takes it from Slurm before Slurm acts on such an option. */
    const bool loses_option =
        SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 11, 0) && is_set(spank, TEE_LATE_OPTION);
    for (size_t i = 0; i < sizeof(not_inherited) / sizeof(not_inherited[0]); i++)
        spank_unsetenv(spank, not_inherited[i]);
    spank_get_item(spank, S_TASK_GLOBAL_ID, &task);
    enum teesched_action action = teesched_task(plan, task, &prefix, &reason);
    if (loses_option && (action == TEESCHED_ACTION_LAUNCH || action == TEESCHED_ACTION_RECORD)) {
        action = TEESCHED_ACTION_REFUSE;
        reason = "this Slurm would skip --task-prolog and --multi-prog under --tee or "
                 "--tee-record; run those programs from the command itself";
    }
    switch (action) {
    case TEESCHED_ACTION_LEAVE:
        return;
    case TEESCHED_ACTION_RECORD:
        if (wrap(spank, prefix) < 0)
            dprintf(STDERR_FILENO, "teesched: not recording: cannot run %s: %m\n", prefix[0]);
        return;
    case TEESCHED_ACTION_LAUNCH:
        if (wrap(spank, prefix) == 0)
            return;
        dprintf(STDERR_FILENO, "teesched: refused: cannot run %s: %m; tell your administrator\n",
                prefix[0]);
        break;
    case TEESCHED_ACTION_REFUSE:
        dprintf(STDERR_FILENO, "teesched: refused: %s\n", reason ? reason : "out of memory");
        break;
    }
    _exit(teesched_refusal_exit_code());
}
