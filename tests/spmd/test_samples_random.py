"""Random nested samples come back equal from a store and from `share`."""

from support.blocks import examples, naming
from support.nested import VALUES, assert_equal, data_sets, with_views

import osc_rdma


def test_a_store_gives_back_equal_samples():
    for samples in map(with_views, examples(data_sets(), 20, number=0)):
        with naming(samples), osc_rdma.Store.from_dataset(samples) as store:
            for got, given in zip(store.__getitems__(range(len(store))), samples, strict=True):
                assert_equal(got, given, depth_of_fields=1)


def test_share_gives_an_equal_object():
    for given in map(with_views, examples(VALUES, 15, number=0)):
        with naming(given):
            assert_equal(osc_rdma.share(given), given)
