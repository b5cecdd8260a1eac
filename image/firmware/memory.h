/* The memory map is the host's word, and nothing measures it. So RAM must lie within
 * fixed bounds: any that overlapped a device's addresses or the firmware's own would be shared with
 * it, or could be wiped by it. */
#pragma once

#include <Uefi.h>

#include <Pi/PiMultiPhase.h>

/* Room for the firmware's fixed pages, and for its own allocations above them. */
#define MIN_LOW_BYTES SIZE_128MB
/* The most that QEMU's q35 puts below 4 GiB. */
#define MAX_LOW_BYTES 0xb0000000U
/* Below the address bits that mark a page as shared or as encrypted. */
#define MAX_RAM_END BIT46

static inline BOOLEAN may_be_ram(UINT64 start, UINT64 bytes)
{
    if ((start | bytes) & EFI_PAGE_MASK)
        return FALSE;
    if (start == 0)
        return bytes >= MIN_LOW_BYTES && bytes <= MAX_LOW_BYTES;
    return start >= BASE_4GB && start < MAX_RAM_END && bytes > 0 && bytes <= MAX_RAM_END - start;
}

/* Where the pages that a TDX host adds before the launch start and end, in turn. They are the
 * sections of the TDVF metadata, and a test compares the two. All other RAM is still to be
 * accepted. */
static const UINT32 added_pages[] = {0x800000, 0x806000, 0x809000, 0x80d000, 0x811000, 0x820000};
#define TD_HOB_BYTES SIZE_8KB

static inline EFI_HOB_RESOURCE_DESCRIPTOR *put_ram(EFI_HOB_RESOURCE_DESCRIPTOR *at, UINT64 start,
                                                   UINT64 end, BOOLEAN is_added)
{
    at->Header.HobType = EFI_HOB_TYPE_RESOURCE_DESCRIPTOR;
    at->Header.HobLength = sizeof *at;
    at->ResourceType = is_added ? EFI_RESOURCE_SYSTEM_MEMORY : EFI_RESOURCE_MEMORY_UNACCEPTED;
    at->ResourceAttribute = EFI_RESOURCE_ATTRIBUTE_PRESENT | EFI_RESOURCE_ATTRIBUTE_INITIALIZED |
                            EFI_RESOURCE_ATTRIBUTE_TESTED;
    at->PhysicalStart = start;
    at->ResourceLength = end - start;
    return at + 1;
}

/* Replaces a TDX host's list, which may name devices and firmware volumes too, with one of our own
 * for the same sizes. Returns FALSE if the list is not one of RAM that may_be_ram. */
static inline BOOLEAN rewrite_td_hob(UINT8 *list)
{
    EFI_HOB_HANDOFF_INFO_TABLE *first = (VOID *)list;
    EFI_HOB_RESOURCE_DESCRIPTOR *const ranges = (VOID *)(first + 1), *at = ranges;
    UINT64 low_end = 0, high_end = BASE_4GB;

    for (; at->Header.HobType != EFI_HOB_TYPE_END_OF_HOB_LIST; at++) {
        UINT64 *end = at->PhysicalStart < BASE_4GB ? &low_end : &high_end;
        if ((UINT8 *)(at + 2) > list + TD_HOB_BYTES ||
            at->Header.HobType != EFI_HOB_TYPE_RESOURCE_DESCRIPTOR || at->PhysicalStart != *end ||
            at->ResourceLength > MAX_RAM_END)
            return FALSE;
        *end += at->ResourceLength;
    }
    if (!may_be_ram(0, low_end) ||
        (high_end != BASE_4GB && !may_be_ram(BASE_4GB, high_end - BASE_4GB)))
        return FALSE;

    /* This runs before any library is ready. */
    for (UINTN i = 0; i < TD_HOB_BYTES; i++)
        ((volatile UINT8 *)list)[i] = 0;
    UINT64 start = 0;
    at = ranges;
    for (UINTN i = 0; i < ARRAY_SIZE(added_pages); start = added_pages[i++])
        at = put_ram(at, start, added_pages[i], i % 2);
    at = put_ram(at, start, low_end, FALSE);
    if (high_end != BASE_4GB)
        at = put_ram(at, BASE_4GB, high_end, FALSE);
    at->Header.HobType = EFI_HOB_TYPE_END_OF_HOB_LIST;
    at->Header.HobLength = sizeof at->Header;
    first->Header.HobType = EFI_HOB_TYPE_HANDOFF;
    first->Header.HobLength = sizeof *first;
    first->Version = EFI_HOB_HANDOFF_TABLE_VERSION;
    first->EfiEndOfHobList = (UINTN)(&at->Header + 1);
    return TRUE;
}
