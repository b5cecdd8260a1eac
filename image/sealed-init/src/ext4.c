/* An empty ext4 for the scratch disk, made by libext2fs, so that an image needs no mke2fs.
 *
 * It has no journal, since it never outlives its guest. The inode tables stay unwritten, so a disk
 * of any size is ready at once. */

#include <sys/random.h>
#include <sys/types.h>

#include <ext2fs/ext2fs.h>

enum { BLOCK_BYTES = 4096, LOG_BLOCK_KIB = 2, INODE_BYTES = 256, LOG_GROUPS_PER_FLEX = 4 };
/* As mke2fs: an inode for each block of a small disk, and for every fourth of a large one. */
enum { SMALL_DISK_BLOCKS = 131072, BLOCKS_PER_INODE = 4 };

static __u32 inodes_for(blk64_t blocks)
{
    blk64_t few = blocks / BLOCKS_PER_INODE;
    if (few < SMALL_DISK_BLOCKS)
        return blocks < SMALL_DISK_BLOCKS ? blocks : SMALL_DISK_BLOCKS;
    return few < INT32_MAX ? few : INT32_MAX;
}

static errcode_t fill(ext2_filsys fs)
{
    static const char zeros[BLOCK_BYTES];
    fs->super->s_def_hash_version = EXT2_HASH_HALF_MD4;
    if (getrandom(fs->super->s_hash_seed, sizeof fs->super->s_hash_seed, 0) < 0)
        return EXT2_ET_SHORT_READ;
    errcode_t error = ext2fs_allocate_tables(fs);
    /* This block holds the root and the reserved inodes. */
    if (!error)
        error = io_channel_write_blk64(fs->io, ext2fs_inode_table_loc(fs, 0), 1, zeros);
    if (!error)
        error = ext2fs_mkdir(fs, EXT2_ROOT_INO, EXT2_ROOT_INO, NULL);
    for (ext2_ino_t inode = 1; !error && inode < EXT2_FIRST_INODE(fs->super); inode++) {
        if (inode != EXT2_ROOT_INO)
            ext2fs_inode_alloc_stats2(fs, inode, 1, 0);
    }
    return error;
}

/* Returns 0, or libext2fs's code of the error. */
errcode_t make_ext4(const char *device, blk64_t blocks)
{
    struct ext2_super_block wanted = {
        .s_rev_level = EXT2_DYNAMIC_REV,
        .s_log_block_size = LOG_BLOCK_KIB,
        .s_inode_size = INODE_BYTES,
        .s_inodes_count = inodes_for(blocks),
        .s_desc_size = EXT2_MIN_DESC_SIZE_64BIT,
        .s_log_groups_per_flex = LOG_GROUPS_PER_FLEX,
        .s_feature_compat = EXT2_FEATURE_COMPAT_DIR_INDEX | EXT4_FEATURE_COMPAT_SPARSE_SUPER2,
        .s_feature_incompat = EXT2_FEATURE_INCOMPAT_FILETYPE | EXT3_FEATURE_INCOMPAT_EXTENTS |
                              EXT4_FEATURE_INCOMPAT_64BIT | EXT4_FEATURE_INCOMPAT_FLEX_BG,
        .s_feature_ro_compat = EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER |
                               EXT2_FEATURE_RO_COMPAT_LARGE_FILE |
                               EXT4_FEATURE_RO_COMPAT_HUGE_FILE | EXT4_FEATURE_RO_COMPAT_GDT_CSUM |
                               EXT4_FEATURE_RO_COMPAT_DIR_NLINK,
    };
    ext2fs_blocks_count_set(&wanted, blocks);
    ext2_filsys fs = NULL;
    errcode_t error = ext2fs_initialize(device, EXT2_FLAG_64BITS, &wanted, unix_io_manager, &fs);
    if (error)
        return error;
    error = fill(fs);
    errcode_t closing = ext2fs_close_free(&fs);
    return error ? error : closing;
}
