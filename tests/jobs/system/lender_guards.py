"""Asks this process's own lender for descriptors, with and without the right to them."""

import os
import socket
import struct

import pytest
from support.process import Usage
from support.reporting import finish

from osc_rdma._team import address

own = address.own()._replace(pid=0)  # so that /proc is no way
descriptor, inode = own.heap_descriptor, own.heap_inode
before = Usage.now()
for asker, wanted in [
    (own._replace(secret=bytes(16)), (descriptor, inode)),
    (own._replace(secret=own.secret[:8]), (descriptor, inode)),
    (own, (descriptor, inode + 1)),
    (own, (-1, inode)),
]:
    with pytest.raises(ProcessLookupError):
        asker.open(*wanted)
with own._connect() as connection:
    connection.send(b"")
    connection.send(own.secret + struct.pack("qq", descriptor, inode))
    socket.send_fds(connection, [bytes(5000)], [0, 1, 2])
lent = own.open(descriptor, inode)
assert os.pread(lent, 8, 0) == struct.pack("q", own.nonce)
os.close(lent)
assert before.growth().descriptors <= 1  # the lender may not have closed its end of the last answer yet
assert not own.has_ended()
assert own._replace(nonce=own.nonce ^ 1).has_ended()
finish()
