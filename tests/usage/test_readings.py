"""Swap belongs to the whole machine, so these tests stage the kernel's files instead of turning it on."""

import pytest

from hostagent.metering.readings import memory_per_swapped_byte

MIB = 1 << 20


@pytest.mark.parametrize(
    ("device", "swapped_mib", "zswap_mib", "zswap_is_charged", "expected"),
    [
        ("/dev/zram0", 400, 0, True, 0.25),
        ("/dev/zram0", 0, 0, True, 0),
        ("/swapfile", 400, 0, False, 0),
        ("/swapfile", 400, 200, False, 0.5),
        ("/swapfile", 400, 200, True, 0),
    ],
)
def test_compressed_memory_counts_and_swap_on_disk_does_not(
    tmp_path, device, swapped_mib, zswap_mib, zswap_is_charged, expected
):
    sizes = {"SwapTotal": 1000, "SwapFree": 1000 - swapped_mib, "Zswap": zswap_mib}
    files = {
        "proc/meminfo": "".join(f"{name}: {mib << 10} kB\n" for name, mib in sizes.items()) + "HugePages_Total: 0\n",
        "proc/swaps": f"Filename\tType\tSize\tUsed\tPriority\n{device}\tpartition\t1024000\t{swapped_mib << 10}\t100\n",
        "sys/block/zram0/mm_stat": f" {400 * MIB} {90 * MIB} {100 * MIB} 0 {120 * MIB} 7 0 0 0\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_per_swapped_byte(zswap_is_charged=zswap_is_charged, root=tmp_path) == expected
