#include "options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char *values[TEE_OPTION_COUNT];

/* Fires once for each occurrence: #SBATCH lines, the environment, then the command line. Keeping
 * every level stops --tee=none from undoing a script's own. Values are checked by the controller,
 * which alone knows the site; an error from here would drain a node. */
static int remember(int option, const char *argument, int remote)
{
    const char *earlier = option == TEE_LEVELS || option == TEE_PORTS ? values[option] : NULL;
    char *value = NULL;

    if (asprintf(&value, "%s%s%s", earlier ? earlier : "", earlier ? "," : "",
                 argument ? argument : "") < 0)
        return remote ? 0 : -1;
    free(values[option]);
    values[option] = value;
    return 0;
}

static struct spank_option options[] = {
    {"tee", "LEVEL", "run in the cheapest TEE that meets LEVEL, such as confidential", 1,
     TEE_LEVELS, remember},
    {"tee-profile", "FILE|NAME", "predict the slowdown from this profile", 1, TEE_PROFILE,
     remember},
    {"tee-record", "FILE|NAME", "profile this job, inside its guest if it is tagged", 1, TEE_RECORD,
     remember},
    {"tee-max-slowdown", "X", "refuse rather than run more than X times slower", 1,
     TEE_MAX_SLOWDOWN, remember},
    {"tee-platform", "NAME", "use this platform, if it meets the level", 1, TEE_PLATFORM, remember},
    {"tee-keep-time", NULL, "--time already allows for the slowdown", 0, TEE_KEEP_TIME, remember},
    {"tee-port", "PORT", "make this port of the job's guest reachable on its node", 1, TEE_PORTS,
     remember},
};

int tee_options_register(spank_t spank)
{
    for (size_t i = 0; i < sizeof(options) / sizeof(options[0]); i++) {
        if (spank_option_register(spank, &options[i]) != ESPANK_SUCCESS)
            return -1;
    }
    return 0;
}

const char *tee_option(enum tee_option option)
{
    return values[option];
}
