#pragma once

#include <PiDxe.h>

/* Unless it holds, says `why` on the serial port, and halts for good. */
VOID require(BOOLEAN holds, const CHAR8 *why);

VOID install_acpi_tables(UINT32 cpus);

/* Stands in for the clock, the variables and the other services that this firmware does not have.
 */
VOID install_absent_services(VOID);
