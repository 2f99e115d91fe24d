"""The proofs that open a `tcp` connection."""

import pytest

from osc_rdma._transports.messages.authentication import proofs, siphash

# SipHash-2-4's published vectors, by length: the key and the message are the bytes 0, 1, 2 and so on.
VECTORS = {
    0: "310e0edd47db6f72",
    8: "6224939a79f5f593",
    16: "db9bc2577fcc2a3f",
    24: "94af49f6c650adb8",
    32: "ce7cf2722f512771",
    40: "d0a704536ba93e0e",
    48: "51a9cb9ecba312e6",
    56: "bd838d3aafbf8db7",
}


@pytest.mark.parametrize("length", VECTORS)
def test_siphash_gives_the_published_values(length):
    assert siphash(bytes(range(16)), bytes(range(length))).to_bytes(8, "little").hex() == VECTORS[length]


def test_every_byte_of_the_inputs_changes_both_halves_of_both_proofs():
    inputs = [bytes(48), *(bytes(index) + b"\1" + bytes(47 - index) for index in range(48))]
    found = [proof for each in inputs for proof in proofs(each[:16], each[16:32], each[32:])]
    assert len({half for proof in found for half in (proof[:8], proof[8:])}) == 4 * len(inputs)


def test_a_block_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="16 bytes"):
        proofs(bytes(16), bytes(15), bytes(16))
