#include "contexts.h"

#include <unistd.h>

void tee_job_begin(spank_t spank, const struct teesched_host *host)
{
    uint32_t job_id = 0;

    if (spank_get_item(spank, S_JOB_ID, &job_id) == ESPANK_SUCCESS)
        teesched_prolog(host, job_id, environ);
}

void tee_job_end(spank_t spank, const struct teesched_host *host)
{
    uint32_t job_id = 0;

    if (spank_get_item(spank, S_JOB_ID, &job_id) == ESPANK_SUCCESS)
        teesched_epilog(host, job_id);
}
