"""PyTorch's CPU tensors take the same way in as its GPU tensors do."""

import sys
import types
import weakref
from unittest.mock import patch

import pytest
import torch
from support.reporting import finish

import osc_rdma

memory, layer = torch.zeros(4, 4, dtype=torch.bfloat16), torch.nn.Linear(4, 4, dtype=torch.bfloat16)
win = osc_rdma.Win.Create(memory)
win.Lock(0)
has_interface = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
with patch.object(torch.Tensor, "__dlpack__", None if has_interface else torch.Tensor.__dlpack__):
    win.Put(layer.weight, 0)
    win.Accumulate(layer.weight, 0)
    win.Get(result := torch.zeros(20, dtype=torch.bfloat16)[4:], 0)
assert torch.equal(memory, 2 * layer.weight) and torch.equal(result, memory.ravel())
result = weakref.ref(result)
assert result() is None

for call, tensor, cause in (
    (win.Get, layer.weight, "require gradient"),
    (win.Put, torch.ones(2, dtype=torch.complex64).conj(), "conjugate"),
    (win.Put, torch.ones(8)[::2], "not contiguous"),
    (win.Put, torch.ones(2).to_sparse(), "layout"),
):
    with pytest.raises(BufferError, match=cause):
        call(tensor, 0)


def finish_kernel():
    pinned.fill_(next(values))
    return True


# Without the bindings, PyTorch itself is asked about a pinned tensor's stream.
sys.modules["cuda.bindings.driver"] = None
pinned, values = torch.zeros(4, 4, dtype=torch.bfloat16), iter(range(1, 10))
pinned.is_pinned, stream = lambda: True, types.SimpleNamespace(cuda_stream=0, query=finish_kernel)
with patch.object(torch.cuda, "current_stream", lambda _: stream):
    win.Put(pinned, 0)
    with patch.object(torch.Tensor, "__dlpack_c_exchange_api__", None, create=True):
        win.Accumulate(pinned, 0)
    assert (memory == 1 + 2).all()
    over_pinned = osc_rdma.Win.Create(pinned)
    over_pinned.Fence()
    assert (pinned == 4).all()
over_pinned.Free()
win.Unlock(0)
win.Free()
finish()
