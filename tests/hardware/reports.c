/* A guest driver that gives configfs-tsm unsigned reports, in place of sev-guest or tdx-guest.
 *
 * A report is laid out as the vendor specifies, and holds only the data that it was asked for.
 */
#include <linux/dmi.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/tsm.h>
#include <linux/version.h>

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 16, 0)
#define tsm_report_ops tsm_ops
#define tsm_report_register tsm_register
#endif

#ifdef TDX
enum { SIZE = 1226, DATA = 568 };
/* The version, the key's type and the TEE; then the sizes and types of the signature's parts. */
static const u8 blank[SIZE] = {
    [0] = 4,   [2] = 2,      [4] = 0x81, [632] = 0x4e, [633] = 2,
    [764] = 6, [766] = 0xc8, [767] = 1,  [1220] = 5,
};
#else
enum { SIZE = 0x4a0, DATA = 0x50 };
/* The version, the policy and the signature's algorithm. */
static const u8 blank[SIZE] = {[0] = 2, [0xa] = 3, [0x34] = 1};
#endif

static int report_new(struct tsm_report *report, void *unused)
{
    if (report->desc.inblob_len != TSM_INBLOB_MAX) {
        return -EINVAL;
    }
    report->outblob = kmemdup(blank, SIZE, GFP_KERNEL);
    if (report->outblob == NULL) {
        return -ENOMEM;
    }
    memcpy(report->outblob + DATA, report->desc.inblob, TSM_INBLOB_MAX);
    /* tdx-guest gives an empty quote when the host's service has failed. */
    report->outblob_len = dmi_match(DMI_PRODUCT_NAME, "no-quotes") ? 0 : SIZE;
    return 0;
}

static const struct tsm_report_ops operations = {.name = "stand-in", .report_new = report_new};

static int __init start(void)
{
    return tsm_report_register(&operations, NULL);
}

module_init(start);
MODULE_DESCRIPTION("Unsigned reports for teesched's tests");
MODULE_LICENSE("GPL");
