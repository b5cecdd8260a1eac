/* What both plugins give the core: Slurm's configuration, its log, and munge. */
#ifndef TEESCHED_HOST_H
#define TEESCHED_HOST_H

#include "teesched.h"

/* Describes the running daemon. config may be NULL; both strings must outlive the result. */
struct teesched_host tee_host(const char *config, const char *state_dir);

#endif
