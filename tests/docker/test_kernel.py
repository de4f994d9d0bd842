"""What a microVM's kernel offers to containers: modules on demand, and their devices."""

import pytest
from e2b import Sandbox

# In one command, since each costs seconds in emulation.
SCRIPT = """
box=/.aenv/bin/busybox
loaded() { echo "$1:" $($box grep -oE '^(dummy|loop|tun) ' /proc/modules | $box sort); }
loaded before
$box stat -c '%n %a' /dev/fuse /dev/net/tun
$box tunctl -t tap0
$box truncate -s 1M /tmp/disk && $box losetup -f /tmp/disk && $box cat /sys/block/loop0/loop/backing_file
$box mkdir /tmp/fuse && $box mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 mine /tmp/fuse 3<>/dev/fuse
$box grep -o '^mine /tmp/fuse fuse' /proc/mounts
$box modprobe dummy
loaded after
echo changed: $($box ls /.aenv/disk/upper/usr/lib /.aenv/disk/upper/lib 2>&-)
"""


@pytest.mark.firecracker
def test_modules_load_at_first_use_and_leave_no_trace_in_the_files(firecracker):
    with Sandbox.create("base", timeout=300 * firecracker.scale, **firecracker.sdk_options) as sandbox:
        result = sandbox.commands.run(SCRIPT, user="root", timeout=60 * firecracker.scale)
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        "before:",
        "/dev/fuse 666",
        "/dev/net/tun 666",
        "tap0",
        "/tmp/disk",
        "mine /tmp/fuse fuse",
        "after: dummy loop tun",
        "changed:",
    ]
