"""Confines the calling process, and all that it starts, with the kernel's own means. Needs no root."""

import ctypes
import errno
import os
import resource
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from evaluator.facts import Isolation
from evaluator.limits import FILE_BYTES
from evaluator.process.renames import allow_renames_between_folders

_NEW_USER, _NEW_NETWORK, _NEW_IPC = 0x10000000, 0x40000000, 0x08000000
_SIGNAL_SCOPE_ABI = 6

_REFUSED = (
    *("ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd", "io_uring_setup", "bpf", "perf_event_open"),
    *("keyctl", "add_key", "request_key", "mount", "umount2", "pivot_root", "unshare", "setns"),
    *("truncate", "utime", "utimes", "utimensat", "futimesat"),  # beyond Landlock, or beyond its early versions
)
# Build tools make these calls and stop if they fail, so they succeed and do nothing. The first row keeps the
# whole tree in one process group. Landlock does not cover the other rows.
_IGNORED = (
    *("setsid", "setpgid"),
    *("chmod", "fchmod", "fchmodat", "fchmodat2", "chown", "fchown", "lchown", "fchownat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
    *("setpriority", "ioprio_set"),
)
_ONLY_ON_ITSELF = ("prlimit64", "sched_setaffinity", "sched_setscheduler", "sched_setparam", "sched_setattr")
_SIGNALS = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_send_signal")


@dataclass(frozen=True)
class Grants:
    read: list[Path]
    write: list[Path]
    gpu: bool
    browse: list[Path] = field(default_factory=list)  # folders whose files' names may be read


def confine(grants: Grants) -> Isolation:
    """Use each means that this kernel has, and say which those were."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit may be lower already
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    namespaces = _enter_namespaces()
    _drop_capabilities()
    landlock = _restrict_files(grants)
    if landlock == 1:
        allow_renames_between_folders()
    seccomp = _restrict_calls(signals_scoped=landlock >= _SIGNAL_SCOPE_ABI)
    means = [name for name, used in [("landlock", landlock), ("seccomp", seccomp), ("namespaces", namespaces)] if used]
    return Isolation(level="full" if landlock and seccomp else "partial" if means else "none", means=means)


def _enter_namespaces() -> bool:
    unshare = ctypes.CDLL(None).unshare
    user, group = os.getuid(), os.getgid()
    if unshare(_NEW_NETWORK | _NEW_IPC) == 0:
        return True
    if unshare(_NEW_USER | _NEW_NETWORK | _NEW_IPC) != 0:
        return False
    with suppress(OSError):  # some distributions refuse the maps; the namespaces hold without them
        for name, text in [("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")]:
            Path("/proc/self", name).write_text(text)
    return True


def _drop_capabilities() -> None:
    version_3_for_this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)
    ctypes.CDLL(None).capset(version_3_for_this_process, (ctypes.c_uint32 * 6)())


def _restrict_files(grants: Grants) -> int:
    """Returns the version of Landlock that was applied, or 0."""
    from py_landlock import AccessFs, Landlock, LandlockError

    on_files = AccessFs.READ_FILE | AccessFs.EXECUTE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
    read = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.EXECUTE
    write = AccessFs(sum(AccessFs)) & ~AccessFs.MAKE_CHAR & ~AccessFs.MAKE_BLOCK
    # Other processes' folders in /proc show their command lines.
    system = [path for path in Path("/proc").iterdir() if not path.name.isdigit() and not path.is_symlink()]
    devices = [Path("/dev", name) for name in ("null", "zero", "random", "urandom")]
    if grants.gpu:
        devices += [*Path("/dev").glob("nvidia*"), Path("/dev/dxg")]
    # In /proc, where CUDA names its threads, and on 9p, a rule lasts only while the kernel keeps the folder's entry.
    for folder in filter(os.path.isdir, [Path("/proc/self"), *grants.read, *grants.write]):
        os.open(folder, os.O_PATH)
    try:
        rules = Landlock(strict=False)
        for paths, access in [
            ([*grants.read, *system], read),
            ([*grants.write, *devices, Path("/proc/self")], write),
            (grants.browse, AccessFs.READ_DIR),
        ]:
            for path in filter(os.path.exists, paths):
                rules.add_path_rule(path, access=access if path.is_dir() else access & on_files)
        rules.apply()
    except (LandlockError, OSError):
        return 0
    return rules.abi_version


def _restrict_calls(signals_scoped: bool) -> bool:
    try:
        import pyseccomp as seccomp
    except (OSError, RuntimeError):  # libseccomp is not installed
        return False

    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def answer(code: int, calls: tuple[str, ...], *conditions: object) -> None:
        for call in calls:
            with suppress(OSError, ValueError):  # a call that this architecture or library does not have
                rules.add_rule(seccomp.ERRNO(code), call, *conditions)

    answer(errno.EPERM, _REFUSED)
    answer(0, _IGNORED)
    answer(0, _ONLY_ON_ITSELF, seccomp.Arg(0, seccomp.NE, 0))
    # CUDA needs to make Unix sockets, but nothing needs to reach a server through one.
    answer(errno.EPERM, ("socket",), seccomp.Arg(0, seccomp.NE, socket.AF_UNIX))
    for datagrams in (socket.SOCK_DGRAM, socket.SOCK_RAW):
        answer(errno.EPERM, ("socket", "socketpair"), seccomp.Arg(1, seccomp.MASKED_EQ, 0xF, datagrams))
    answer(errno.ECONNREFUSED, ("connect",))
    if not signals_scoped:
        answer(errno.EPERM, _SIGNALS, seccomp.Arg(0, seccomp.NE, os.getpid()))
    try:
        rules.load()
    except OSError:
        return False
    return True
