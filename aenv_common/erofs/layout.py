"""EROFS on disk, after the kernel's fs/erofs/erofs_fs.h, as far as uncompressed images use it."""

import struct

MAGIC = 0xE0F5E1E2
BLOCK_BITS = 12
BLOCK_BYTES = 1 << BLOCK_BITS

SUPERBLOCK_AT = 1024
# Magic, block bits, the root's ID, the count of inodes, the time of compact inodes, the count of blocks, and the first
# blocks of the inodes and of the shared attributes. Zeros in the rest ask for no feature.
SUPERBLOCK = struct.Struct("<I8xBxHQQ4xIII80x")

# An inode's ID is its offset among the inodes, in these units.
INODE_UNIT_BYTES = 32
# Form, size of attributes, mode, size, first block or device, user and group.
COMPACT_INODE = struct.Struct("<HHH2xI4xI4xHH4x")
# The same, with a serial number before the user, and after the group the time, its nanoseconds and the count of links.
EXTENDED_INODE = struct.Struct("<HHH2xQIIIIQII16x")
# A form is this flag, and the layout shifted left by one.
EXTENDED = 1
# The data is a run of blocks. In the second layout, the last of them follows the inode instead.
PLAIN_LAYOUT, INLINE_LAYOUT = 0, 2

# The inode's ID, the name's offset in the block, and the file's type.
DIRECTORY_ENTRY = struct.Struct("<QHBx")

XATTR_HEADER_BYTES = 12
# The size of the name, the number of its prefix, and the size of the value.
XATTR_ENTRY = struct.Struct("<BBH")
XATTR_PREFIXES = {
    1: "user.",
    2: "system.posix_acl_access",
    3: "system.posix_acl_default",
    4: "trusted.",
    6: "security.",
}
