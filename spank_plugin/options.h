/* The --tee options, which Slurm parses on the submit host and again in slurmstepd. */
#ifndef TEESCHED_OPTIONS_H
#define TEESCHED_OPTIONS_H

#include <slurm/spank.h>

enum tee_option {
    TEE_LEVELS, /* every --tee, joined by commas */
    TEE_PORTS,  /* likewise */
    TEE_PROFILE,
    TEE_RECORD,
    TEE_MAX_SLOWDOWN,
    TEE_PLATFORM,
    TEE_KEEP_TIME,
    TEE_OPTION_COUNT,
};

/* Returns 0, or -1 if Slurm turned an option down. */
int tee_options_register(spank_t spank);

/* Returns the option's value, or NULL if it was not given. */
const char *tee_option(enum tee_option option);

#endif
