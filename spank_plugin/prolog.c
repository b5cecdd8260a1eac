#include "contexts.h"

#include <unistd.h>

void tee_job_begin(spank_t spank, const struct teesched_daemon *daemon)
{
    uint32_t job_id = 0;

    if (spank_get_item(spank, S_JOB_ID, &job_id) == ESPANK_SUCCESS)
        teesched_prolog(daemon, job_id, (const teesched_text *)environ);
}

void tee_job_end(spank_t spank, const struct teesched_daemon *daemon)
{
    uint32_t job_id = 0;

    if (spank_get_item(spank, S_JOB_ID, &job_id) == ESPANK_SUCCESS)
        teesched_epilog(daemon, job_id);
}
