/* A SPANK plugin for a user's own client: sends $SEND_NAME=$SEND_VALUE with the job. */
#include <slurm/slurm_version.h>
#include <slurm/spank.h>
#include <stdlib.h>

SPANK_PLUGIN(own_client, 1)

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    const char *name = getenv("SEND_NAME"), *value = getenv("SEND_VALUE");

    (void)argc;
    (void)argv;
    return name && value && spank_job_control_setenv(spank, name, value, 1) == 0 ? 0 : -1;
}
