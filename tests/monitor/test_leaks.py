import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from slicewise.monitor import graphs
from slicewise.monitor.holders import census
from slicewise.monitor.leaks import LeakFinder, Moment


def follow(root, step, batches=8, allocated=lambda batch: 0, batch_size=lambda batch: 1):
    finder, messages = LeakFinder(), []
    for batch in range(1, batches + 1):
        step()
        ending = "finished" if batch == batches else None
        moment = Moment(batch, 0, batch_size(batch), 0, allocated(batch), False, 1, lambda _: 2**30, set, ending=ending)
        messages += finder.update(census({"self": root}), moment)
    return messages


def test_a_long_list_is_sized_from_a_sample_and_views_count_once():
    data = torch.zeros(1000, 25)
    found = census({"self": SimpleNamespace(copies=[each.clone() for each in data], views=list(data))})
    assert (found["self.copies"].count, found["self.copies"].size) == pytest.approx((1000, data.nbytes))
    assert (found["self.views"].count, found["self.views"].size) == (1, data.nbytes)


def test_cycles_slots_and_odd_tensors_are_walked_without_running_their_code():
    @dataclass(slots=True)
    class Record:
        items: list

        def __getattr__(self, name):
            raise AssertionError(name)

    module = nn.LazyLinear(2)
    module.record = Record([torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.ones(2).to_mkldnn()])
    module.record.items += [module.record, module.record.items, module]
    assert list(census({"self": module})) == ["self.record.items"]


def test_the_same_leak_in_many_layers_makes_one_warning():
    net = nn.Sequential(*(nn.Identity() for _ in range(5)))
    (message,) = follow(net, lambda: [vars(layer).setdefault("maps", []).append(torch.ones(99)) for layer in net])
    assert "`self.0.maps`" in message
    assert "4 more like it" in message


def test_no_tensor_is_kept_alive():
    root, finder = SimpleNamespace(last=torch.ones(9, requires_grad=True).exp()), LeakFinder()
    finder.update(census({"self": root}), Moment(1, 0, 1, 0, 0, True, 1, lambda _: 0, set))
    storage = weakref.ref(root.last.untyped_storage())
    del root.last
    assert storage() is None


def test_steady_growth_without_a_holder_is_reported_but_warm_up_and_longer_batches_are_not():
    root, idle, steady = SimpleNamespace(), lambda: None, lambda batch: batch * 2**24
    (message,) = follow(root, idle, allocated=steady)
    assert "16.0 MiB a step, and at that rate there are about 64 steps left" in message
    assert not follow(root, idle, allocated=lambda batch: min(batch, 4) * 2**26)
    assert not follow(root, idle, allocated=steady, batch_size=steady)


def test_a_graph_weighs_what_it_has_saved_until_backward_frees_that():
    loss = nn.Parameter(torch.ones(2**18)).exp().sum()
    assert graphs.weight(loss.grad_fn, 0, set()) == pytest.approx((2**20, 0), rel=0.01)
    loss.backward()
    assert graphs.weight(loss.grad_fn, 0, set())[0] < 2**12


def test_weighing_a_checkpointed_graph_does_not_rerun_it():
    calls = []
    out = checkpoint(lambda x: calls.append(1) or x.exp(), torch.ones(3, requires_grad=True), use_reentrant=False)
    graphs.weight(out.grad_fn, 0, set())
    assert len(calls) == 1
