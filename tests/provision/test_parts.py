import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_site.provision import ProvisionError, parts, toolchain
from aenv_site.provision.recipes import images, kernel, tools
from tests.provision import firecracker_binaries


def run_in_the_tools(root, program):
    (root / ".aenv").mkdir()
    script = 'mount -o loop,ro "$0" "$1/.aenv" && exec chroot "$1" /.aenv/bin/aenvd -I -c "$2"'
    argv = ["unshare", "--mount", "sh", "-c", script, tools.ensure_tools(print), root, program]
    return subprocess.check_output(argv, text=True)


@pytest.mark.slow
def test_the_tools_need_nothing_of_the_image(tmp_path):
    program = """
import importlib, os, sys, threading
extensions = [name.partition(".")[0] for name in os.listdir("/.aenv/lib/python3.13/lib-dynload")]
for name in [*extensions, "h11", "python_multipart", "guest.daemon"]:
    importlib.import_module(name)
for module in list(sys.modules.values()):
    if cached := getattr(module, "__cached__", None):
        assert open(cached, "rb").read(8)[4] == 1, f"{cached} is not unchecked bytecode"
print(sys.getfilesystemencoding(), {"_ssl", "_ctypes", "_sqlite3"} <= set(extensions))
"""
    assert run_in_the_tools(tmp_path, program) == "utf-8 True\n"


@pytest.mark.slow
def test_the_daemons_start_opens_no_module_but_the_bundle(tmp_path):
    program = """
import sys
from guest import bundle
opened = []
sys.addaudithook(lambda event, arguments: event == "open" and opened.append(arguments[0]))
bundle.use()
from guest import daemon
bundle.drop()
print(*opened, daemon.__file__, daemon.asyncio.run.__code__.co_filename)
import guest.interpreter.routes
"""
    assert run_in_the_tools(tmp_path, program).split() == [
        "/.aenv/lib/python3/dist-packages/guest/modules.marshal",
        "/.aenv/lib/python3/dist-packages/guest/daemon.py",
        "/.aenv/lib/python3.13/asyncio/runners.py",
    ]


def test_the_same_files_always_pack_to_the_same_bytes(tmp_path):
    def pack(name, order, time_s):
        tree = tmp_path / name
        tree.mkdir()
        for file in order:
            (tree / file).write_text(f"content of {file}")
            os.utime(tree / file, (time_s, time_s))
        toolchain.pack_erofs(tree, tmp_path / f"{name}.erofs", print)
        return (tmp_path / f"{name}.erofs").read_bytes()

    image = pack("first", "abc", toolchain.FIXED_TIME_S + 1)
    assert image == pack("second", "cba", toolchain.FIXED_TIME_S + 1000)
    assert [image.index(f"content of {file}".encode()) % 4096 for file in "abc"] == [0, 0, 0]


@pytest.mark.slow
def test_a_second_start_needs_no_network_and_builds_nothing(monkeypatch):
    for name, value in firecracker_binaries.ensure().items():
        monkeypatch.setenv(name, value)
    paths = [parts.ensure_parts(runtime, print) for runtime in ("gvisor", "firecracker")]
    paths.append(images.ensure_image("base", print).path)
    argv = ["unshare", "--net", sys.executable, "-m", "aenv_site.provision", "gvisor", "firecracker", "base"]
    again = subprocess.run(argv, capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (0, "")
    assert again.stdout.split() == list(map(str, paths))


@pytest.mark.slow
def test_modules_are_numbered_after_what_they_need():
    busybox = tools.ensure_interpreter(print) / "bin/busybox"
    with kernel.ensure_guest_initramfs(print).open("rb") as archive:
        names = subprocess.check_output([busybox, "cpio", "-t"], stdin=archive, text=True).split()
    modules = [name.partition("-")[2] for name in sorted(names) if name.endswith(".ko")]
    assert modules.index("failover.ko") < modules.index("net_failover.ko") < modules.index("virtio_net.ko")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.binary(max_size=64), st.integers(0, 0x248))
def test_what_is_not_a_kernel_is_refused(header, padding):
    with pytest.raises(ProvisionError, match="AENV_KERNEL"):
        kernel.extract_elf(bytes(padding) + header * 20)


def test_an_unknown_image_is_refused(empty_cache):
    with pytest.raises(ProvisionError, match="Choose one of: base, code-interpreter-v1"):
        images.ensure_image("ubuntu", print)
    assert not empty_cache.parent.exists()
