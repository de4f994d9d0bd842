#!/bin/busybox sh
# A Firecracker guest's first process. It sets up what gVisor's sandboxes are given ready-made, then runs init.
set -e
box=/bin/busybox

$box mkdir -p /.aenv /dev /disk /lower /merged /proc /sys
$box mount -t devtmpfs devtmpfs /dev
exec <>/dev/console >&0 2>&0
$box mount -t proc proc /proc
$box mount -t sysfs sysfs /sys
$box mount -t cgroup2 cgroup2 /sys/fs/cgroup
$box mkdir -p /dev/net /dev/pts /dev/shm
$box mount -t devpts -o gid=5,mode=0620,ptmxmode=0666 devpts /dev/pts
$box mount -t tmpfs -o mode=1777 tmpfs /dev/shm

for module in /modules/*.ko; do
    # A module for a CPU feature that this host lacks refuses to load; a missing driver shows at the mounts below.
    $box insmod "$module" || true
done
$box rm -r /modules

$box mount -t erofs -o ro /dev/vda /.aenv
$box mount -t erofs -o ro /dev/vdb /lower
$box mount -t ext4 -o noatime,noinit_itable /dev/vdc /disk

# As in a container: a large allocation is granted, and a process that then uses too much of it is killed.
echo 1 >/proc/sys/vm/overcommit_memory

$box hostname sandbox
$box ip link set lo up
$box ip addr add 169.254.0.21/30 dev eth0
$box ip link set eth0 up
$box ip route add default via 169.254.0.22

# Without these the upper layer is a plain record of changes, which can be exported as an image layer.
export OVERLAY_OPTIONS=,redirect_dir=off,metacopy=off,index=off

# The tools hold modules only for aenv's own kernel.
if [ -x /.aenv/bin/modprobe ]; then
    # The kernel runs this in the root that we are in now, whatever becomes of the guest's.
    echo /.aenv/bin/modprobe >/proc/sys/kernel/modprobe
    # Opening one of these loads its module.
    $box mknod -m 666 /dev/net/tun c 10 200
    $box mknod -m 660 /dev/loop-control c 10 237
    # The image's own modprobe finds the modules through a layer below the image, which no export sees. Of two
    # lowerdir options, the last counts.
    if [ -L /lower/lib ]; then
        OVERLAY_OPTIONS=$OVERLAY_OPTIONS,lowerdir=/lower:/.aenv/underlay
    elif [ -d /lower/lib ]; then
        OVERLAY_OPTIONS=$OVERLAY_OPTIONS,lowerdir=/lower:/.aenv/underlay/usr
    fi
fi
# As udev would. An operator's kernel may lack either.
$box chmod 666 /dev/fuse /dev/net/tun 2>&- || true

# The console becomes init's terminal, so that the host agent can send it SIGINT by typing Ctrl-C.
exec /.aenv/bin/busybox setsid -c /.aenv/bin/busybox sh /.aenv/init
