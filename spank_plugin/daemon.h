/* What both plugins give the core: Slurm's configuration, its log, and munge. */
#ifndef TEESCHED_DAEMON_H
#define TEESCHED_DAEMON_H

#include "teesched.h"

/* Describes the running daemon. config may be NULL; both strings must outlive the result. */
struct teesched_daemon tee_daemon(const char *config, const char *state_dir);

#endif
