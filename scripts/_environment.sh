# Sourced by the other scripts. Makes .venv hold the locked packages, and does nothing when it already does.

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
pythons="python3 python3.13 python3.12 python3.11"

fail() {
    echo "$0: $*" >&2
    exit 1
}

# install_packages PACKAGE...: Debian or Ubuntu packages.
install_packages() {
    command -v apt-get >/dev/null || fail "Install this system's equivalents of these Debian packages: $*"
    [ "$(id -u)" = 0 ] || fail "These packages are missing: $*. Run this again as root, with sudo."
    echo "Installing on this host: $*"
    apt="env DEBIAN_FRONTEND=noninteractive apt-get -qq --yes --no-install-recommends -oDPkg::Lock::Timeout=120"
    # A new machine has no package index, or an old one.
    $apt install "$@" >/dev/null 2>&1 || { $apt update && $apt install "$@" >/dev/null; } ||
        fail "Could not install $*. Mend apt, then try again."
}

find_python() {
    for python in $pythons; do
        "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    done
    return 1
}

make_venv() {
    find_python || install_packages python3 python3-venv ca-certificates
    find_python || fail "aenv needs Python 3.11 or later, with its venv module. Install that, then try again."
    echo "Making $venv"
    "$python" -m venv --clear "$venv"
}

# ensure_environment LOCK_FILE
ensure_environment() {
    lock=$root/requirements/$1
    stamp=$venv/.installed-$1
    # The checkout's path counts, because a venv cannot be moved.
    wanted=$({ echo "$root" && cat "$lock" "$root/pyproject.toml"; } | sha256sum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && "$venv/bin/python" -c '' 2>/dev/null && return
    grep -qsF "$venv" "$venv/bin/pip" && "$venv/bin/python" -c 'import pip' 2>/dev/null || make_venv
    echo "Installing the Python packages of requirements/$1"
    # Compiling would be most of the work, and Python compiles what it needs when it first imports it.
    install="-m pip install --quiet --disable-pip-version-check --no-deps --no-compile"
    "$venv/bin/python" $install --requirement "$lock" && "$venv/bin/python" $install --editable "$root" ||
        fail "Could not install the Python packages. Check that pip reaches its index, then try again."
    echo "$wanted" >"$stamp"
}
