#pragma once

#include <PiDxe.h>

/* Says why on the serial port, and halts for good. */
_Noreturn VOID halt(const CHAR8 *why);

static inline VOID require(BOOLEAN holds, const CHAR8 *fault)
{
    if (!holds)
        halt(fault);
}

VOID install_acpi_tables(UINT32 cpus);

/* Stands in for the clock, the variables and the other services that this firmware does not have.
 */
VOID install_absent_services(VOID);
