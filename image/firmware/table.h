/* What this firmware will boot. `teesched seal` writes it at the start of the file, which SEV-SNP
 * and TDX both measure. image/src/table.rs has the same layout. */
#pragma once

#include <Base.h>

#ifdef MDEPKG_NDEBUG
#error "the checks in edk2.patch need ASSERT"
#endif

/* Linux reaches no more without help from the hypervisor, which `nopv` turns down. */
#define MAX_CPUS 255

struct file {
    UINT32 bytes;
    UINT8 sha256[32];
};

struct table {
    CHAR8 name[16];
    UINT32 cpus;
    struct file kernel, initramfs, options, tdx_options;
};

/* Only for the PEI stage. Later, SEV-SNP's driver maps the flash's addresses as shared memory,
 * which the host writes. So PEI hands the table on in a HOB with this name. */
#define TABLE_IN_FLASH ((const struct table *)(BASE_4GB - SIZE_1MB))
static const GUID table_guid = {
    0x3b0e6d52, 0x9c41, 0x4f7a, {0xa6, 0x1d, 0x58, 0xe2, 0x07, 0xc9, 0x4b, 0x83}};
