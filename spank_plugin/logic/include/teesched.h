/* The Rust core as the Slurm plugins see it. Keep in step with predictor/ffi/src/abi/.
 *
 * Input strings may be NULL, meaning "not given", and are only read during the call.
 * Output strings are NULL or allocated by malloc: the caller frees them. No panic crosses here. */
#ifndef TEESCHED_H
#define TEESCHED_H

#include <stdbool.h>
#include <stdint.h>

#define TEESCHED_EXIT_REFUSED 78

/* What the daemon knows and can do. sign and verify return NULL, or a static error text. */
struct teesched_host {
    const char *slurm_conf;
    const char *config; /* instead of the site file beside slurm_conf */
    const char *state_dir;
    const char *cluster;
    const char *auth_info;
    const char *gres_prefix;
    uint32_t slurm_uid;
    bool prolog_at_alloc;
    void (*log)(const char *message);
    const char *(*sign)(const char *socket, const char *payload, char **credential);
    const char *(*verify)(const char *socket, const char *credential, char **payload,
                          uint32_t *signer);
};

/* ---- submit host ---- */

/* Sets *json to the compact profile, or *error. */
void teesched_read_profile(const char *file_or_name, char **json, char **error);
/* Sets *path to the absolute path that --tee-record will write, or *error. */
void teesched_locate_record(const char *file_or_name, char **path, char **error);

/* ---- controller ---- */

/* Numbers are 0 where not given. A time of UINT32_MAX is unlimited. */
struct teesched_job {
    const char *account, *partition, *features, *prefer, *script, *container, *submit_line;
    const char *tres_per_node, *tres_per_job, *tres_per_socket, *tres_per_task;
    char *const *argv;
    char *const *environment;
    char *const *spank_env;
    uint64_t memory;
    uint32_t argc, environment_size, spank_env_size;
    uint32_t uid, gid, time_limit, time_min;
    uint32_t min_nodes, min_cpus, tasks, cpus_per_task;
    bool has_memory, memory_per_cpu, heterogeneous, names_nodes;
};

enum teesched_action { TEESCHED_REFUSE, TEESCHED_LEAVE, TEESCHED_LAUNCH, TEESCHED_RECORD };

/* Only the message is set unless the job is to be launched. */
struct teesched_route {
    char *message, *partition, *features, *tres_per_node, *admin_comment, *credential, *script;
    uint64_t memory; /* per CPU if the job's was */
    uint32_t time_limit, time_min;
};

/* Keeps last good copies of the site file and the model. */
void teesched_start_controller(const struct teesched_host *host);
enum teesched_action teesched_submit(const struct teesched_host *host,
                                     const struct teesched_job *job, struct teesched_route *route);
/* Waits briefly for the audit log to be written. */
void teesched_flush(void);

/* ---- node ---- */

/* Keeps a last good copy of the site file. */
void teesched_start_node(const struct teesched_host *host);
/* Judges a job from the prolog's environment and records the verdict for its steps. */
void teesched_prolog(const struct teesched_host *host, uint32_t job_id, char *const *environment);
void teesched_epilog(const struct teesched_host *host, uint32_t job_id);

struct teesched_step {
    const char *levels, *platform, *record; /* the step's own options */
    const char *program_dir;
    uint64_t mem_mib;
    uint32_t job_id, step_id, restarts, uid, tasks, cpus;
    bool batch;
};

/* The controller's view of a job whose prolog left no verdict. */
struct teesched_job_info {
    const char *admin_comment, *account, *partition, *constraints;
    uint32_t gid, nodes;
};

/* What a step's tasks will do. It lasts as long as the process; NULL is a refusal. */
struct teesched_plan;

/* Returns NULL if the prolog left no verdict. */
struct teesched_plan *teesched_plan(const struct teesched_host *host,
                                    const struct teesched_step *step);
struct teesched_plan *teesched_plan_unrecorded(const struct teesched_host *host,
                                               const struct teesched_step *step,
                                               const struct teesched_job_info *info);
/* In the forked task, as root. */
void teesched_open_devices(struct teesched_plan *plan);

#define TEESCHED_PREFIX_WORDS 12

/* In the forked task, as the user. Fills the zeroed prefix with the words that go before the
 * task's own, or sets *message to the reason for a refusal. */
enum teesched_action teesched_task(const struct teesched_plan *plan, uint32_t task,
                                   char *(*prefix)[TEESCHED_PREFIX_WORDS], char **message);

#endif
