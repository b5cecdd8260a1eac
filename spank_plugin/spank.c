/* spank_tee.so: Slurm's entry points. In plugstack.conf it takes config=FILE and state=DIR. */
#include "contexts.h"
#include "daemon.h"
#include "options.h"

#include <slurm/slurm_version.h>
#include <string.h>
#include <unistd.h>

SPANK_PLUGIN(tee, 1)

static struct teesched_daemon node(int argc, char **argv)
{
    static const char config_key[] = "config=", state_key[] = "state=";
    const char *config = NULL, *state_dir = "/var/spool/teesched";

    for (int i = 0; i < argc; i++) {
        if (strncmp(argv[i], config_key, strlen(config_key)) == 0)
            config = argv[i] + strlen(config_key);
        else if (strncmp(argv[i], state_key, strlen(state_key)) == 0)
            state_dir = argv[i] + strlen(state_key);
        else
            slurm_error("teesched: plugstack.conf: unknown %s; use config= or state=", argv[i]);
    }
    return tee_daemon(config, state_dir);
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    if (spank_context() == S_CTX_SLURMD) {
        const struct teesched_daemon daemon = node(argc, argv);
        teesched_start_node(&daemon);
    }
    if (spank_context() == S_CTX_SLURMD || spank_context() == S_CTX_JOB_SCRIPT)
        return 0;
    if (spank_remote(spank))
        tee_step_begin(spank);
    return tee_options_register(spank) < 0 && !spank_remote(spank) ? -1 : 0;
}

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR) {
        const struct teesched_daemon host = tee_daemon(NULL, NULL);
        return tee_client_send(spank, &host);
    }
    if (spank_context() == S_CTX_REMOTE) {
        const struct teesched_daemon daemon = node(argc, argv);
        tee_step_plan(spank, &daemon);
    }
    return 0;
}

int slurm_spank_job_prolog(spank_t spank, int argc, char **argv)
{
    const struct teesched_daemon daemon = node(argc, argv);
    uint32_t job_id = 0;

    if (spank_get_item(spank, S_JOB_ID, &job_id) == ESPANK_SUCCESS)
        teesched_prolog(&daemon, job_id, (const teesched_text *)environ);
    return 0;
}

int slurm_spank_job_epilog(spank_t spank, int argc, char **argv)
{
    const struct teesched_daemon daemon = node(argc, argv);
    uint32_t job_id = 0;

    if (spank_get_item(spank, S_JOB_ID, &job_id) == ESPANK_SUCCESS)
        teesched_epilog(&daemon, job_id);
    return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
    (void)spank;
    (void)argc;
    (void)argv;
    tee_task_prepare();
    return 0;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    (void)argc;
    (void)argv;
    tee_task_start(spank);
    return 0;
}
