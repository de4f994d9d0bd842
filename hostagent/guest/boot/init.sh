#!/.aenv/bin/busybox sh
# PID 1 of every sandbox. It starts with the tools at /.aenv, the template's image at /lower and the writable disk
# at /disk, joins them into the guest's root, and then keeps the guest daemon running and reaps orphans.
# It stays outside that root, so nothing that a command unmounts or removes there can keep it from doing so.
set -e
box=/.aenv/bin/busybox

# Called by its bare name, an applet runs in a fork of this shell. On gVisor that takes a third of the time of an exec.
mount_all() {
    mount -a -T /proc/self/fd/0
}

# On gVisor, the files of a capture may come as layers. A listing of /layers would hide the mounts that come later.
export AENV_SAVED_LAYERS=
number=0
while [ -d /layers/saved-$number ]; do
    AENV_SAVED_LAYERS=/layers/saved-$number:$AENV_SAVED_LAYERS
    number=$((number + 1))
done
mkdir -p /disk/upper /disk/work
mount_all <<END
overlay /merged overlay lowerdir=$AENV_SAVED_LAYERS/lower,upperdir=/disk/upper,workdir=/disk/work$OVERLAY_OPTIONS
/disk /.aenv/disk none bind
tmpfs /.aenv/run tmpfs mode=0755
END
unset OVERLAY_OPTIONS
missing= cgroup=
if [ "$AENV_RUNTIME" = gvisor ]; then
    missing=/.aenv/run/pids cgroup="none /.aenv/run/pids cgroup pids"
fi
for folder in /merged/.aenv /merged/dev /merged/proc /merged/sys; do
    # An image may have a file or a link by that name.
    if [ -L $folder ] || { [ -e $folder ] && [ ! -d $folder ]; }; then
        rm $folder
    fi
    [ -d $folder ] || missing="$missing $folder"
done
[ -z "$missing" ] || mkdir $missing
mount_all <<END
$cgroup
/.aenv /merged/.aenv none rbind
/dev /merged/dev none rbind
/proc /merged/proc none rbind
/sys /merged/sys none rbind
END
# The daemon makes this working directory its root.
cd /merged
# The kernel refuses user namespaces to processes in a mere chroot, so make the overlay the real root where we can.
mount -o move . / 2>/dev/null || true
set +e

# The host agent asks for this with SIGINT when the daemon does not answer.
# It is a subshell, because the trap for a child's end would overwrite that child's exit status here.
repair() (
    trap '' INT
    $box ip link set eth0 up 2>&-
    $box ip addr add 169.254.0.21/30 dev eth0 2>&-
    $box ip route add default via 169.254.0.22 2>&-
    $box sync && echo "aenv: repaired and synced"
)
trap repair INT
# SIGCHLD also arrives when the daemon is stopped, and init then continues it.
trap 'kill -CONT $daemon 2>&-' CHLD
# gVisor, unlike Linux, delivers signals that init has no handler for.
trap : HUP QUIT TERM USR1 USR2

export DAEMON_RESTARTS=0
while :; do
    # The shell opens /dev/null for every background job.
    [ -c /dev/null ] || { $box rm -rf /dev/null; $box mknod -m 666 /dev/null c 1 3; }
    /.aenv/bin/aenvd -I -m guest &
    daemon=$!
    while kill -CONT $daemon 2>&-; do
        wait $daemon
    done
    DAEMON_RESTARTS=$((DAEMON_RESTARTS + 1))
    $box usleep 50000
done
