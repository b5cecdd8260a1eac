/* Runs the firmware's rewrite of a TDX host's memory map, which no emulator reaches: stdin to
 * stdout. */
#include "memory.h"

#include <unistd.h>

int main(void)
{
    static UINT64 list[TD_HOB_BYTES / sizeof(UINT64)];
    if (read(0, list, sizeof list) < 0 || !rewrite_td_hob((UINT8 *)list))
        return 1;
    return write(1, list, sizeof list) != sizeof list;
}
