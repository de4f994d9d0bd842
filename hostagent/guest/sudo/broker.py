"""Runs sudo for one caller, whose connection is descriptor 0.

gVisor makes the effective user equal the real one at every exec. So a real sudo is started as root under ptrace and,
before it has run any code of its own, is made to take the caller's id as its real one.
"""

import _signal
import _socket
import ctypes
import os
import select
import struct

from ..libc import libc
from . import LENGTH_BYTES, REAL_SUDO, is_installed, limit_open_files

_MAX_REQUEST_BYTES = 4 << 20
_TRACE_ME, _PEEK, _POKE, _GET_REGISTERS, _SET_REGISTERS, _DETACH, _RUN_TO_SYSCALL = 0, 2, 5, 12, 13, 17, 24
_SET_OPTIONS, _DIE_WITH_TRACER = 0x4200, 0x100000
# Indexes into x86-64's user_regs_struct.
_RAX, _RDX, _RSI, _RDI, _SYSCALL_NUMBER, _RIP, _RSP = 10, 12, 13, 14, 15, 16, 19
_Registers = ctypes.c_uint64 * 27
_SETRESUID = 117
_SYSCALL_INSTRUCTION_BYTES = 2
_AT_SECURE = 23
_WORD_BYTES = 8


def _ptrace(request: int, pid: int, address: int = 0, data: int = 0) -> int:
    libc.ptrace.restype = ctypes.c_long
    ctypes.set_errno(0)
    result = libc.ptrace(request, pid, ctypes.c_ulong(address), ctypes.c_ulong(data))
    if number := ctypes.get_errno():
        raise OSError(number, os.strerror(number))
    return result


def _wait_for_trap(pid: int) -> ctypes.Array[ctypes.c_uint64]:
    status = os.waitpid(pid, 0)[1]
    if not os.WIFSTOPPED(status) or os.WSTOPSIG(status) != _signal.SIGTRAP:
        raise OSError(f"sudo did not stop as expected: status {status}")
    registers = _Registers()
    _ptrace(_GET_REGISTERS, pid, 0, ctypes.addressof(registers))
    return registers


def _mark_secure(pid: int, stack: int) -> None:
    """Tell the loader and libc that this is a set-user-id program, so that they distrust its environment."""
    address = stack + (_ptrace(_PEEK, pid, stack) + 2) * _WORD_BYTES
    while _ptrace(_PEEK, pid, address):
        address += _WORD_BYTES
    address += _WORD_BYTES
    while (key := _ptrace(_PEEK, pid, address)) != _AT_SECURE:
        if not key:
            raise OSError("sudo has no AT_SECURE entry")
        address += 2 * _WORD_BYTES
    _ptrace(_POKE, pid, address + _WORD_BYTES, 1)


def _set_real_user(pid: int, uid: int) -> None:
    """Swap the program's first system call for setresuid, then let it make that call again."""
    _ptrace(_RUN_TO_SYSCALL, pid)
    original = _wait_for_trap(pid)
    call = _Registers(*original)
    call[_SYSCALL_NUMBER], call[_RDI], call[_RSI], call[_RDX] = _SETRESUID, uid, 0, 0
    _ptrace(_SET_REGISTERS, pid, 0, ctypes.addressof(call))
    _ptrace(_RUN_TO_SYSCALL, pid)
    _wait_for_trap(pid)
    if _status_field(pid, "Uid")[:2] != [uid, 0]:
        raise OSError("sudo did not take the caller's id")
    original[_RAX] = original[_SYSCALL_NUMBER]
    original[_RIP] -= _SYSCALL_INSTRUCTION_BYTES
    _ptrace(_SET_REGISTERS, pid, 0, ctypes.addressof(original))


def _status_field(pid: int, name: str) -> list[int]:
    with open(f"/proc/{pid}/status", "rb") as file:
        # The last match, since the process's name comes first and is its own to choose.
        lines = [line for line in file if line.startswith(f"{name}:".encode())]
    return [int(number) for number in lines[-1].split()[1:]]


def _act_as_setuid(pid: int, uid: int) -> None:
    try:
        stack = _wait_for_trap(pid)[_RSP]
        _ptrace(_SET_OPTIONS, pid, 0, _DIE_WITH_TRACER)
        _mark_secure(pid, stack)
        _set_real_user(pid, uid)
        _ptrace(_DETACH, pid)
    except BaseException:
        # Left alone, it would run as if root had called it.
        os.kill(pid, _signal.SIGKILL)
        raise


def _start(caller: _socket.socket) -> int:
    # gVisor's SO_PEERCRED describes whoever asks, but it checks the credentials that are sent with a message.
    caller.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    caller.send(b"\0")
    length, attachments, _, _ = caller.recvmsg(LENGTH_BYTES, 256, _socket.MSG_CMSG_CLOEXEC)
    attached = {kind: data for _, kind, data in attachments}
    caller_pid, uid, gid = struct.unpack("iII", attached[_socket.SCM_CREDENTIALS])
    *standard, directory = struct.unpack("4i", attached[_socket.SCM_RIGHTS])
    request = caller.recv(min(int.from_bytes(length), _MAX_REQUEST_BYTES), _socket.MSG_WAITALL)
    umask, count, *strings = request.split(b"\0")
    arguments, variables = strings[: int(count)], strings[int(count) :]
    groups = _status_field(caller_pid, "Groups")
    real = os.stat(REAL_SUDO) if is_installed() else None
    if (real and (real.st_uid != 0 or not real.st_mode & 0o4000)) or _status_field(caller_pid, "Uid")[0] != uid:
        raise OSError("Linux would not have made this caller root")

    pid = os.fork()
    if not pid:
        try:
            os.setsid()
            for number, fd in enumerate(standard):
                os.dup2(fd, number)
            os.fchdir(directory)
            os.umask(int(umask))
            if real:
                # First, because a broker in a service's container may trace only a process of its own group.
                _ptrace(_TRACE_ME, 0)
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
            _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
            if not real:
                from .builtin import become

                become(arguments, variables, uid, gid)
            limit_open_files()
            os.execve(REAL_SUDO, [b"sudo", *arguments], dict(entry.partition(b"=")[::2] for entry in variables))
        finally:
            os._exit(1)
    if real:
        _act_as_setuid(pid, uid)
    for fd in standard:
        os.close(fd)
    return pid


def main() -> None:
    caller = _socket.socket(fileno=0)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    pid = _start(caller)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if woken in select.select([caller.fileno(), woken], [], [])[0]:
            os.read(woken, 256)
        elif number := caller.recv(1):
            os.killpg(pid, number[0])
        else:
            # The stand-in was killed, and with it goes all that it started.
            from ..processes.spawn import signal_tree

            signal_tree(pid, _signal.SIGKILL)
            return
    caller.send(os.waitstatus_to_exitcode(ended[1]).to_bytes(4, signed=True))
