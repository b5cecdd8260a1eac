/* The boot manager: it starts the one kernel that the measured table names, or halts. */
#include "boot.h"
#include "table.h"

#include <Guid/EventGroup.h>
#include <Guid/LinuxEfiInitrdMedia.h>
#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/CpuLib.h>
#include <Library/HobLib.h>
#include <Library/MemoryAllocationLib.h>
#include <Library/QemuFwCfgLib.h>
#include <Library/SerialPortLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Library/UefiLib.h>
#include <Protocol/Bds.h>
#include <Protocol/LoadFile2.h>
#include <Protocol/LoadedImage.h>
#include <mbedtls/sha256.h>

struct buffer {
    UINT8 *start;
    UINTN bytes;
};

static VOID say(const CHAR8 *text)
{
    SerialPortWrite((UINT8 *)text, AsciiStrLen(text));
}

_Noreturn VOID halt(const CHAR8 *why)
{
    DisableInterrupts();
    say("teesched-firmware: ");
    say(why);
    say("\n");
    for (;;)
        CpuSleep();
}

/* The digest is of the copy in private memory, which is the one that is then used. */
static struct buffer load(const CHAR8 *name, const struct file *measured, const CHAR8 *fault)
{
    FIRMWARE_CONFIG_ITEM item = 0;
    UINTN offered = 0;
    require(!QemuFwCfgFindFile(name, &item, &offered) && offered == measured->bytes, fault);

    struct buffer copy = {AllocatePool(measured->bytes), measured->bytes};
    require(copy.start != NULL, "the guest has too little memory");
    QemuFwCfgSelectItem(item);
    /* Each part passes through a buffer that is shared with the host. */
    for (UINTN at = 0; at < copy.bytes; at += SIZE_1MB)
        QemuFwCfgReadBytes(MIN(SIZE_1MB, copy.bytes - at), copy.start + at);

    UINT8 digest[sizeof measured->sha256];
    require(mbedtls_sha256(copy.start, copy.bytes, digest, 0) == 0 &&
                CompareMem(digest, measured->sha256, sizeof digest) == 0,
            fault);
    return copy;
}

static struct buffer initramfs;

static EFI_STATUS EFIAPI read_initramfs(EFI_LOAD_FILE2_PROTOCOL *self, EFI_DEVICE_PATH *path,
                                        BOOLEAN is_boot, UINTN *room, VOID *target)
{
    UINTN given = target ? *room : 0;
    *room = initramfs.bytes;
    if (given < initramfs.bytes)
        return EFI_BUFFER_TOO_SMALL;
    CopyMem(target, initramfs.start, initramfs.bytes);
    return EFI_SUCCESS;
}

/* Linux asks for the file at this device path (drivers/firmware/efi/libstub/efi-stub-helper.c). */
static VOID offer_initramfs(VOID)
{
    static EFI_LOAD_FILE2_PROTOCOL reader = {read_initramfs};
    static struct {
        VENDOR_DEVICE_PATH media;
        EFI_DEVICE_PATH end;
    } path = {
        {{MEDIA_DEVICE_PATH, MEDIA_VENDOR_DP, {sizeof path.media}}, LINUX_EFI_INITRD_MEDIA_GUID},
        {END_DEVICE_PATH_TYPE, END_ENTIRE_DEVICE_PATH_SUBTYPE, {sizeof path.end}},
    };
    EFI_HANDLE handle = NULL;
    require(!gBS->InstallMultipleProtocolInterfaces(&handle, &gEfiDevicePathProtocolGuid, &path,
                                                    &gEfiLoadFile2ProtocolGuid, &reader, NULL),
            "the initramfs cannot be handed on");
}

static VOID start_kernel(struct buffer kernel, struct buffer options)
{
    EFI_HANDLE handle = NULL;
    EFI_LOADED_IMAGE_PROTOCOL *image = NULL;
    require(!gBS->LoadImage(FALSE, gImageHandle, NULL, kernel.start, kernel.bytes, &handle) &&
                !gBS->HandleProtocol(handle, &gEfiLoadedImageProtocolGuid, (VOID **)&image),
            "the kernel is no EFI program");
    FreePool(kernel.start);

    image->LoadOptionsSize = (options.bytes + 1) * sizeof(CHAR16);
    CHAR16 *text = AllocateZeroPool(image->LoadOptionsSize);
    require(text != NULL, "the guest has too little memory");
    for (UINTN i = 0; i < options.bytes; i++)
        text[i] = options.start[i];
    image->LoadOptions = text;

    EfiSignalEventReadyToBoot();
    gBS->StartImage(handle, NULL, NULL);
}

static VOID EFIAPI boot(EFI_BDS_ARCH_PROTOCOL *self)
{
    const EFI_HOB_GUID_TYPE *hob = GetFirstGuidHob(&table_guid);
    require(hob != NULL, "the table was lost");
    const struct table *table = (const VOID *)(hob + 1);
    struct buffer options =
        load("opt/teesched/options", TdIsEnabled() ? &table->tdx_options : &table->options,
             "the kernel's command line is not the measured one");
    struct buffer kernel =
        load("opt/teesched/kernel", &table->kernel, "the kernel is not the measured one");
    initramfs =
        load("opt/teesched/initramfs", &table->initramfs, "the initramfs is not the measured one");

    install_acpi_tables(table->cpus);
    offer_initramfs();
    EfiEventGroupSignal(&gEfiEndOfDxeEventGroupGuid);
    start_kernel(kernel, options);
    halt("the kernel did not start");
}

EFI_STATUS EFIAPI install_boot_manager(EFI_HANDLE self, EFI_SYSTEM_TABLE *system)
{
    static EFI_BDS_ARCH_PROTOCOL manager = {boot};
    install_absent_services();
    return gBS->InstallProtocolInterface(&self, &gEfiBdsArchProtocolGuid, EFI_NATIVE_INTERFACE,
                                         &manager);
}
