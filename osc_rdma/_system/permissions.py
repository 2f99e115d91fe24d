"""Give a file that replaces another the same owner, group, permissions and extended attributes."""

from __future__ import annotations

import contextlib
import os
import stat

_ACL = "system.posix_acl_access"


def inherit_access(new: str, old: str) -> None:
    """Where the system refuses a part of that, nobody but the new file's owner gains a right."""
    before = os.stat(old)
    with contextlib.suppress(OSError):
        os.removexattr(new, _ACL)  # which the folder's default has given it
    with contextlib.suppress(OSError):
        os.chown(new, -1, before.st_gid)
    has_group = os.stat(new).st_gid == before.st_gid
    names = []
    with contextlib.suppress(OSError):  # the file system has none
        names = os.listxattr(old)
    for name in names:
        with contextlib.suppress(OSError):
            if name != _ACL or has_group:
                os.setxattr(new, name, os.getxattr(old, name))
    mode = stat.S_IMODE(before.st_mode)
    if _ACL in names and _ACL not in os.listxattr(new):  # it may have kept out anybody
        mode &= stat.S_IRWXU
    elif not has_group:  # the members of both groups change class, so they get what both classes had
        common = mode >> 3 & mode & stat.S_IRWXO
        mode = mode & stat.S_IRWXU | common << 3 | common
    os.chmod(new, mode & 0o777)
    with contextlib.suppress(OSError):
        os.chown(new, before.st_uid, -1)
