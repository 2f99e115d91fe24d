"""A file that replaces another lets in the same people, and never more."""

import errno
import os
import struct

import pytest

from osc_rdma._system.permissions import inherit_access

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
OWNER, USER, GROUP, MASK, OTHERS = 1, 2, 4, 16, 32


def acl(rights_of_1234):
    entries = (OWNER, 6, -1), (USER, rights_of_1234, 1234), (GROUP, 4, -1), (MASK, 4, -1), (OTHERS, 4, -1)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        pytest.skip(f"the file system refuses {name}: {error}")


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old").touch()
    return tmp_path / "old"


def replacement(old):
    (new := old.with_name("new")).touch(0o600)
    inherit_access(str(new), str(old))
    return new


def refuse(*arguments):
    raise OSError(errno.EPERM, "refused")


def test_attributes_and_the_access_list_are_kept(old):
    set_attribute(old, "user.origin", b"run 7")
    set_attribute(old, ACCESS, acl(0))
    new = replacement(old)
    assert (os.getxattr(new, "user.origin"), os.getxattr(new, ACCESS)) == (b"run 7", acl(0))
    assert new.stat().st_mode == old.stat().st_mode


def test_the_folders_default_list_lets_nobody_in(old):
    set_attribute(old.parent, DEFAULT, acl(4))
    assert ACCESS not in os.listxattr(replacement(old))


def test_without_the_access_list_only_the_owner_is_let_in(old, monkeypatch):
    set_attribute(old, ACCESS, acl(0))
    monkeypatch.setattr(os, "setxattr", refuse)
    assert replacement(old).stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file to a foreign group")
@pytest.mark.parametrize(("before", "after"), [(0o660, 0o600), (0o664, 0o644), (0o606, 0o600)])
def test_without_the_group_nobody_gains_a_right(old, monkeypatch, before, after):
    os.chown(old, -1, 4321)
    old.chmod(before)
    monkeypatch.setattr(os, "chown", refuse)
    assert replacement(old).stat().st_mode & 0o777 == after
