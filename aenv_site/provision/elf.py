"""Makes a program load its libraries from a folder of our choice.

patchelf does this by moving sections, and on a program with a fixed address, such as Debian's Python, its 0.18 leaves
overlapping segments that crash the loader. These edits move nothing.
"""

import struct

from aenv_site.provision import ProvisionError

PT_LOAD, PT_DYNAMIC, PT_INTERP = 1, 2, 3
DT_NULL, DT_STRTAB, DT_RPATH = 0, 5, 15
SEGMENT = struct.Struct("<IIQQQQQQ")
DYNAMIC_ENTRY = struct.Struct("<QQ")
# A weak reference to a profiling hook that nothing defines. It stays unresolved under any name, so its name is free.
SPARE_STRING = b"__gmon_start__\0"


def relocate(program: bytes, *, loader: str, library_dir: str) -> bytes:
    """Sets DT_RPATH, which unlike DT_RUNPATH also serves the libraries that the program opens later, and theirs."""
    image = bytearray(program)
    (table,) = struct.unpack_from("<Q", image, 0x20)
    (count,) = struct.unpack_from("<H", image, 0x38)
    segments: dict[int, tuple[int, int, int]] = {}
    for kind, _, offset, address, _, size, _, _ in SEGMENT.iter_unpack(program[table : table + count * SEGMENT.size]):
        segments.setdefault(kind, (offset, address, size))

    offset, _, size = segments[PT_INTERP]
    _overwrite(image, offset, size, loader)

    dynamic, _, size = segments[PT_DYNAMIC]
    entries = list(DYNAMIC_ENTRY.iter_unpack(program[dynamic : dynamic + size]))
    first_offset, first_address, _ = segments[PT_LOAD]
    strings = dict(entries)[DT_STRTAB] - first_address + first_offset
    spare = image.find(SPARE_STRING, strings)
    # The linker ends the table with several null entries, of which one must remain.
    free = [index for index, (tag, _) in enumerate(entries) if tag == DT_NULL]
    if spare < 0 or len(free) < 2:
        raise ProvisionError("A program of Debian's has no room for a library path. Report this as a bug in aenv.")
    _overwrite(image, spare, len(SPARE_STRING), library_dir)
    DYNAMIC_ENTRY.pack_into(image, dynamic + free[0] * DYNAMIC_ENTRY.size, DT_RPATH, spare - strings)
    return bytes(image)


def ignore_system_settings(loader: bytes) -> bytes:
    """Makes glibc's loader look for its two files, which belong to the image, where there can be none."""
    for name in (b"ld.so.preload\0", b"ld.so.cache\0"):
        if b"/etc/" + name not in loader:
            raise ProvisionError(
                "Debian's loader does not name its settings as expected. Report this as a bug in aenv."
            )
        loader = loader.replace(b"/etc/" + name, b"/sys/" + name)
    return loader


def _overwrite(image: bytearray, offset: int, size: int, text: str) -> None:
    assert len(text) < size, f"BUG: {text} does not fit in {size} bytes"
    image[offset : offset + size] = text.encode().ljust(size, b"\0")
