# Runs as root inside a built-in image, once its packages are installed.

useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user
# The day of the last password change would make each day's build differ.
sed -i -E 's/^([^:]*:[^:]*):[0-9]+:/\1::/' /etc/shadow
rm -f /etc/passwd- /etc/shadow- /etc/group- /etc/gshadow- /etc/subuid- /etc/subgid-

cat > /etc/sudoers.d/user <<'END'
Defaults !fqdn
user ALL=(ALL:ALL) NOPASSWD: ALL
END
chmod 440 /etc/sudoers.d/user

# Every command runs in a login shell. Debian's profile would replace the caller's PATH, and forks to do it.
cat > /etc/profile <<'END'
if [ -n "${PS1-}" ] && [ -n "${BASH-}" ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        . "$script"
    fi
done
unset script
END
cat > /home/user/.profile <<'END'
if [ -n "${BASH-}" ] && [ -f "$HOME/.bashrc" ]; then
    . "$HOME/.bashrc"
fi
# Where pip puts the commands that it installs for this user.
if [ -d "$HOME/.local/bin" ]; then
    PATH="$HOME/.local/bin:$PATH"
fi
END
sed -i '/mesg/d' /root/.profile
rm -f /home/user/.bash_logout
touch /home/user/.hushlogin /home/user/.sudo_as_admin_successful
chown -R user:user /home/user

# A sandbox is its own virtual environment. The setting still holds if an upgrade of Python brings the marker back.
rm /usr/lib/python3.*/EXTERNALLY-MANAGED
cat > /etc/pip.conf <<'END'
[global]
break-system-packages = true
disable-pip-version-check = true
root-user-action = ignore
END

printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' > /etc/hosts

# Debian's public mirrors, because the URL of the one that built this image may be private or hold a password.
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* /var/lib/apt/lists/*_*
cat > /etc/apt/sources.list.d/debian.sources <<END
Types: deb
URIs: http://deb.debian.org/debian
Suites: $SUITE $SUITE-updates
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg

Types: deb
URIs: http://deb.debian.org/debian-security
Suites: $SUITE-security
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg
END
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/log/fontconfig.log
