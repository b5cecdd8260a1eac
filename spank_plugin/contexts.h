/* What spank_tee.so does in each Slurm context. Only the client may return an error: on a node,
 * an error from any hook but task_init drains it. */
#ifndef TEESCHED_CONTEXTS_H
#define TEESCHED_CONTEXTS_H

#include "teesched.h"

#include <slurm/spank.h>

/* Set for a step of srun --jobid=N --overlap. */
#define TEE_JOINS "SLURM_TEESCHED_JOINS"
/* Set for a step with --wait. */
#define TEE_WAITS "SLURM_TEESCHED_WAITS"
/* Set for a step with --task-prolog or --multi-prog, which Slurm acts on after its plugins. */
#define TEE_LATE_OPTION "SLURM_TEESCHED_LATE_OPTION"
/* Every level that an srun is asked for, and the value of each --tee after its command. */
#define TEE_STEP_LEVELS "SLURM_TEESCHED_LEVELS"
#define TEE_MISPLACED "SLURM_TEESCHED_MISPLACED"
/* The absolute path of an srun's --tee-record. */
#define TEE_STEP_RECORD "SLURM_TEESCHED_STEP_RECORD"

/* sbatch, salloc and srun: puts the options where the controller can read them. Returns 0 or -1. */
int tee_client_send(spank_t spank, const struct teesched_daemon *host);

/* slurmstepd, as root, once for the step. Only the first sees other plugins' options. */
void tee_step_begin(spank_t spank);
void tee_step_plan(spank_t spank, const struct teesched_daemon *daemon);
/* Each task, first as root and then as the user. The second returns only if the task may go on. */
void tee_task_prepare(void);
void tee_task_start(spank_t spank);
/* Runs the site's TaskProlog, if it has one, and returns its exit code. */
int tee_task_prolog(spank_t spank);

#endif
