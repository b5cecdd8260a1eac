/* A plugin with pyxis's name and its main option, which does nothing. */
#include <slurm/spank.h>
#include <stddef.h>
#include <stdint.h>

SPANK_PLUGIN(pyxis, 1)

static int ignore(int value, const char *argument, int remote)
{
    (void)value;
    (void)argument;
    (void)remote;
    return 0;
}

struct spank_option spank_options[] = {
    {"container-image", "IMAGE", "ignored", 1, 0, ignore},
    SPANK_OPTIONS_TABLE_END,
};

int slurm_spank_init(spank_t spank, int count, char **arguments)
{
    (void)count;
    (void)arguments;
    /* sbatch and salloc do not read the table by themselves. */
    if (spank_context() != S_CTX_ALLOCATOR)
        return 0;
    return spank_option_register(spank, spank_options) == ESPANK_SUCCESS ? 0 : -1;
}
