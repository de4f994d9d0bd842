#!/.aenv/bin/busybox sh
# PID 1 of every sandbox. It starts with the tools at /.aenv, the template's image at /lower and the writable disk
# at /disk, joins them into the guest's root, and then keeps the guest daemon running and reaps orphans.
set -e
box=/.aenv/bin/busybox

if [ "$1" != supervise ]; then
    $box mkdir -p /disk/upper /disk/work
    $box mount -t overlay -o "lowerdir=/lower,upperdir=/disk/upper,workdir=/disk/work$OVERLAY_OPTIONS" overlay /merged
    for folder in .aenv dev proc sys; do
        # An image may have a file or a link by that name.
        if [ -L /merged/$folder ] || [ ! -d /merged/$folder ]; then
            $box rm -f /merged/$folder
            $box mkdir /merged/$folder
        fi
        $box mount -o rbind /$folder /merged/$folder
    done
    $box mount -o bind /disk /merged/.aenv/disk
    $box mount -t tmpfs -o mode=0755 tmpfs /merged/.aenv/run
    if [ "$AENV_RUNTIME" = gvisor ]; then
        $box mkdir /merged/.aenv/run/pids
        $box mount -t cgroup -o pids none /merged/.aenv/run/pids
    fi
    unset OVERLAY_OPTIONS
    cd /merged
    # The kernel refuses user namespaces to processes in a mere chroot, so make the overlay the real root where we can.
    $box mount -o move . / 2>/dev/null || true
    exec $box chroot . $box sh /.aenv/init supervise
fi

trap '' HUP INT QUIT TERM
while :; do
    (trap - HUP INT QUIT TERM; exec /.aenv/bin/aenvd -I -m guest) || $box usleep 50000 || true
done
