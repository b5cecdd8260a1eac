/* edk2's core will not boot without these services, and Linux's EFI stub calls some unchecked. They
 * are gone once Linux runs, which is why its options have efi=noruntime. */
#include "boot.h"

#include <Library/UefiBootServicesTableLib.h>
#include <Protocol/Capsule.h>
#include <Protocol/MonotonicCounter.h>
#include <Protocol/RealTimeClock.h>
#include <Protocol/Reset.h>
#include <Protocol/Variable.h>
#include <Protocol/VariableWrite.h>

static EFI_STATUS EFIAPI not_found(VOID)
{
    return EFI_NOT_FOUND;
}

VOID install_absent_services(VOID)
{
    static EFI_SIMPLE_TEXT_OUTPUT_PROTOCOL no_console;
    no_console.OutputString = (VOID *)not_found;
    gST->ConOut = &no_console;

    EFI_RUNTIME_SERVICES *services = gST->RuntimeServices;
    services->GetTime = (VOID *)not_found;
    services->GetVariable = (VOID *)not_found;
    services->SetVariable = (VOID *)not_found;

    EFI_HANDLE handle = NULL;
    require(!gBS->InstallMultipleProtocolInterfaces(
                &handle, &gEfiCapsuleArchProtocolGuid, NULL, &gEfiMonotonicCounterArchProtocolGuid,
                NULL, &gEfiRealTimeClockArchProtocolGuid, NULL, &gEfiResetArchProtocolGuid, NULL,
                &gEfiVariableArchProtocolGuid, NULL, &gEfiVariableWriteArchProtocolGuid, NULL,
                NULL),
            "the guest has too little memory");
}
