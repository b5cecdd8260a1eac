/* The guest's ACPI tables (ACPI 6.4, 5.2). They list the CPUs, the interrupt controller and a
 * timer, and hold no code. The host has a say in nothing but the CPUs' APIC ids. */
#include "boot.h"
#include "table.h"

#include <Guid/Acpi.h>
#include <IndustryStandard/Acpi.h>
#include <IndustryStandard/Q35MchIch9.h>
#include <IndustryStandard/QemuCpuHotplug.h>
#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/IoLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <OvmfPlatforms.h>

#include <TdxAcpiTable.h>

#define LOCAL_APIC_BASE 0xfee00000
#define IO_APIC_BASE 0xfec00000
#define SCI_IRQ 9

#pragma pack(1)
struct tables {
    EFI_ACPI_6_4_ROOT_SYSTEM_DESCRIPTION_POINTER pointer;
    struct {
        EFI_ACPI_DESCRIPTION_HEADER header;
        UINT64 fadt, madt;
    } xsdt;
    EFI_ACPI_DESCRIPTION_HEADER dsdt;
    EFI_ACPI_2_0_FIXED_ACPI_DESCRIPTION_TABLE fadt;
    struct {
        EFI_ACPI_6_4_MULTIPLE_APIC_DESCRIPTION_TABLE_HEADER start;
        EFI_ACPI_6_4_IO_APIC_STRUCTURE io_apic;
        EFI_ACPI_6_4_INTERRUPT_SOURCE_OVERRIDE_STRUCTURE timer;
        /* Under TDX the mailbox follows the last CPU. */
        EFI_ACPI_6_4_PROCESSOR_LOCAL_APIC_STRUCTURE cpus[MAX_CPUS];
        EFI_ACPI_6_4_MULTIPROCESSOR_WAKEUP_STRUCTURE room;
    } madt;
};
#pragma pack()

/* Fills in the header of the table that ends at `end`, and returns its address. */
static UINT64 finish(EFI_ACPI_DESCRIPTION_HEADER *header, const VOID *end, UINT32 signature,
                     UINT8 revision)
{
    header->Signature = signature;
    header->Revision = revision;
    header->Length = (const UINT8 *)end - (UINT8 *)header;
    header->Checksum = CalculateCheckSum8((UINT8 *)header, header->Length);
    return (UINTN)header;
}

/* From QEMU's registers for CPU hotplug (docs/specs/acpi_cpu_hotplug.rst), since under TDX the
 * firmware cannot ask the other CPUs. A false id only keeps a CPU from starting, which init sees.
 */
static UINT8 apic_id(UINT32 cpu)
{
    /* The first write of 0 may be taken for the order to leave an older interface. */
    IoWrite32(ICH9_CPU_HOTPLUG_BASE + QEMU_CPUHP_W_CPU_SEL, 0);
    IoWrite32(ICH9_CPU_HOTPLUG_BASE + QEMU_CPUHP_W_CPU_SEL, cpu);
    IoWrite8(ICH9_CPU_HOTPLUG_BASE + QEMU_CPUHP_W_CMD, QEMU_CPUHP_CMD_GET_ARCH_ID);
    UINT32 id = IoRead32(ICH9_CPU_HOTPLUG_BASE + QEMU_CPUHP_RW_CMD_DATA);
    require(id < MAX_CPUS, "a CPU's APIC id is too large");
    return id;
}

static UINT64 write_madt(struct tables *all, UINT32 cpus)
{
    all->madt.start.LocalApicAddress = LOCAL_APIC_BASE;
    all->madt.io_apic.Type = EFI_ACPI_6_4_IO_APIC;
    all->madt.io_apic.Length = sizeof all->madt.io_apic;
    all->madt.io_apic.IoApicAddress = IO_APIC_BASE;
    /* IRQ 0 is on the controller's pin 2. */
    all->madt.timer.Type = EFI_ACPI_6_4_INTERRUPT_SOURCE_OVERRIDE;
    all->madt.timer.Length = sizeof all->madt.timer;
    all->madt.timer.GlobalSystemInterrupt = 2;

    for (UINT32 i = 0; i < cpus; i++) {
        all->madt.cpus[i].Type = EFI_ACPI_6_4_PROCESSOR_LOCAL_APIC;
        all->madt.cpus[i].Length = sizeof all->madt.cpus[i];
        all->madt.cpus[i].AcpiProcessorUid = i;
        all->madt.cpus[i].ApicId = apic_id(i);
        all->madt.cpus[i].Flags = EFI_ACPI_6_4_LOCAL_APIC_ENABLED;
        require(i == 0 || all->madt.cpus[i].ApicId > all->madt.cpus[i - 1].ApicId,
                "the CPUs' APIC ids are not in order");
    }
    EFI_ACPI_6_4_MULTIPROCESSOR_WAKEUP_STRUCTURE *end = (VOID *)(all->madt.cpus + cpus);
    if (TdIsEnabled()) {
        end->Type = EFI_ACPI_6_4_MULTIPROCESSOR_WAKEUP;
        end->Length = sizeof *end;
        end->MailBoxAddress = RelocateMailbox();
        require(end->MailBoxAddress != 0, "the guest has too little memory");
        end++;
    }
    return finish(&all->madt.start.Header, end, SIGNATURE_32('A', 'P', 'I', 'C'), 5);
}

/* With the chipset's timer, Linux can find how fast its cycle counter runs. */
static UINT64 write_fadt(struct tables *all)
{
    all->fadt.Dsdt = finish(&all->dsdt, &all->dsdt + 1, SIGNATURE_32('D', 'S', 'D', 'T'), 2);
    all->fadt.SciInt = SCI_IRQ;
    all->fadt.PmTmrBlk = ICH9_PMBASE_VALUE + ACPI_TIMER_OFFSET;
    all->fadt.PmTmrLen = 4;
    return finish(&all->fadt.Header, &all->fadt + 1, SIGNATURE_32('F', 'A', 'C', 'P'), 3);
}

VOID install_acpi_tables(UINT32 cpus)
{
    struct tables *all = NULL;
    require(!gBS->AllocatePool(EfiACPIReclaimMemory, sizeof *all, (VOID **)&all) &&
                (UINTN)all < BASE_4GB - sizeof *all,
            "the guest has too little memory");
    ZeroMem(all, sizeof *all);
    all->xsdt.fadt = write_fadt(all);
    all->xsdt.madt = write_madt(all, cpus);

    EFI_ACPI_6_4_ROOT_SYSTEM_DESCRIPTION_POINTER *pointer = &all->pointer;
    pointer->Signature = EFI_ACPI_6_4_ROOT_SYSTEM_DESCRIPTION_POINTER_SIGNATURE;
    pointer->Revision = EFI_ACPI_6_4_ROOT_SYSTEM_DESCRIPTION_POINTER_REVISION;
    pointer->Length = sizeof *pointer;
    pointer->XsdtAddress =
        finish(&all->xsdt.header, &all->xsdt + 1, SIGNATURE_32('X', 'S', 'D', 'T'), 1);
    pointer->Checksum =
        CalculateCheckSum8((UINT8 *)pointer, sizeof(EFI_ACPI_1_0_ROOT_SYSTEM_DESCRIPTION_POINTER));
    pointer->ExtendedChecksum = CalculateCheckSum8((UINT8 *)pointer, sizeof *pointer);
    require(!gBS->InstallConfigurationTable(&gEfiAcpiTableGuid, pointer),
            "the guest has too little memory");
}
