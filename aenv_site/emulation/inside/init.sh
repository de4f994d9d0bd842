#!/bin/busybox sh
# PID 1 of the emulated host. It starts in the initramfs, moves to the real root, and powers off when the supervisor ends.
set -e
[ $$ = 1 ]

if [ "$1" != supervise ]; then
    /bin/busybox --install -s /bin
    mkdir /system
    mount -t devtmpfs devtmpfs /dev
    for module in /modules/*.ko; do
        insmod "$module"
    done
    mount -t erofs -o ro /dev/vda /system
    mount -t erofs -o ro /dev/vdb /system/opt/aenv
    mount -t ext4 -o noatime,discard,noinit_itable /dev/vdc /system/data
    mount -t proc proc /system/proc
    mount -t sysfs sysfs /system/sys
    mount -t cgroup2 cgroup2 /system/sys/fs/cgroup
    mount -t tmpfs -o mode=0755 tmpfs /system/run
    mount -t tmpfs tmpfs /system/tmp
    mount -o move /dev /system/dev
    mkdir /system/dev/pts /system/dev/shm
    mount -t devpts devpts /system/dev/pts
    mount -t tmpfs tmpfs /system/dev/shm
    ln -s /proc/self/fd /system/dev/fd
    cp /init /system/run/init
    exec switch_root /system /bin/busybox sh /run/init supervise
fi

# The console appears only once its device has been probed, which can be after the kernel looked for it.
until [ -e /dev/hvc0 ] && [ -e /dev/vport0p1 ]; do
    usleep 10000
done
exec </dev/null >/dev/hvc0 2>&1
set +e
cd /opt/aenv
/usr/bin/python3 -S -m supervisor

kill -KILL -1
sync
# Loop devices may still hold files open; a read-only file system is as clean as an unmounted one.
umount /data 2>/dev/null || mount -o remount,ro /data
poweroff -f
