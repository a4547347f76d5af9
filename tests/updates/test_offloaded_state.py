"""Optimizer state off the device, and updates in chunks: stock's result to the bit, within the cap."""

import copy
import errno
import gc
import io
import threading
from functools import partial
from itertools import accumulate

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.profiler import ProfilerActivity, profile

from slicewise import MicroBatch, SlicingError
from slicewise.replay.stores import FileStore
from slicewise.updates.chunks import Chunks, ParameterPart
from slicewise.updates.stored import Stored
from tests.capped import clips, pooled
from tests.support import ROUNDING, Net, classify, distance, fit, make_trainer, mixed, points, serve, weights

DATA = points(4, 4, 4)


class Heavy(Net):
    """Its weights are far larger than its activations. With a `depth` of 1, one tensor has nearly all of them."""

    def __init__(self, make=optim.AdamW, depth=6, width=96, step=None, **attributes):
        torch.manual_seed(0)
        middle = nn.Linear(12, width), *(nn.Linear(width, width) for _ in range(depth)), nn.Linear(width, 12)
        super().__init__(step, *middle, make=make, **attributes)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """The plans of all updates that were made in chunks."""
    plans, run = [], Chunks.run

    def noting(self, *args):
        plans.append([[type(member) for member in chunk] for chunk in self.members])
        run(self, *args)

    monkeypatch.setattr(Chunks, "run", noting)
    monkeypatch.setattr("slicewise.memory.budget._MOST_GROWTH", 0)  # the test process grows for reasons of its own
    return plans


def capped(build, times, folder, **arguments):
    return MicroBatch(memory=int(times * weights(build()).nbytes), offload_dir=folder, **arguments)


def states(run):
    return [optimizer.state_dict() for optimizer in run.module.trainer.optimizers]


def assert_identical(got, want):
    assert want.moved.any()
    assert torch.equal(got.moved, want.moved)
    torch.testing.assert_close(states(got), states(want), rtol=0, atol=0, check_device=False)
    assert got.module.trainer.global_step == want.module.trainer.global_step


def fit_identically(build, callback, *others, data=DATA, **options):
    options = {"accelerator": "cpu", **options}
    got = fit(build(), data, callback, *others, route="whole", **options)
    assert_identical(got, fit(build(), data, *others, **options))
    return got


def peak_of(run):
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.AdamW, amsgrad=True),
        partial(optim.Adam, fused=True),
        partial(optim.NAdam, foreach=True),
        partial(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.1),
        optim.Adagrad,
        optim.ASGD,
        optim.Rprop,
    ],
    ids=lambda make: getattr(make, "func", make).__name__,
)
def test_a_tensor_that_is_too_large_for_a_chunk_is_updated_in_parts(make, planned, tmp_path):
    build = partial(Heavy, make, depth=1, width=250)
    got = fit_identically(build, capped(build, 2.6, tmp_path), gradient_clip_val=0.1)
    assert got.reports[0].offloaded_state
    assert [sum(chunk.count(ParameterPart) for chunk in plan) > 2 for plan in planned] == [True] * len(DATA)


def test_the_cap_is_kept_from_the_first_batch_to_the_end_of_the_fit(tmp_path):
    for build in (partial(Heavy, depth=12), partial(Heavy, depth=1, width=300)):
        module, size = build(), weights(build()).nbytes
        trainer = make_trainer(capped(build, 2.4, tmp_path), accelerator="cpu")
        assert size + peak_of(partial(trainer.fit, module, serve(DATA[:2]))) <= 2.4 * size


@pytest.mark.parametrize(
    ("make", "times"),
    [
        (partial(StochasticWeightAveraging, 0.01, swa_epoch_start=1), 5.3),
        (partial(ModelPruning, "l1_unstructured", use_global_unstructured=False, make_pruning_permanent=False), 8),
    ],
    ids=["averaging", "pruning"],
)
def test_room_is_left_for_callbacks_that_work_on_the_weights(make, times, tmp_path):
    build = partial(Heavy, depth=2, width=150)
    module, size = build(), weights(build()).nbytes
    trainer = make_trainer(capped(build, times, tmp_path), make(), accelerator="cpu")
    assert size + peak_of(partial(trainer.fit, module, serve(DATA[:1]))) <= times * size


def test_only_as_much_moves_as_the_budget_needs(planned, tmp_path):
    size = weights(Heavy()).nbytes
    assert fit_identically(Heavy, capped(Heavy, 5, tmp_path)).reports[-1].offloaded_state == 0
    assert not planned
    report = fit_identically(Heavy, capped(Heavy, 3.7, tmp_path)).reports[-1]
    assert 0.3 * size < report.offloaded_state < 1.2 * size
    assert report.offloaded_state + report.memory["optimizer state"] == pytest.approx(2 * size, rel=0.01)
    assert "of state offloaded" in str(report)


def test_chunks_cure_the_peak_of_foreach_with_nowhere_to_offload_to(planned):
    build = partial(Heavy, partial(optim.Adam, foreach=True))
    assert fit_identically(build, capped(build, 4.5, None)).reports[-1].offloaded_state == 0
    assert len(planned) == len(DATA)
    module = build()
    with pytest.raises(SlicingError, match=r'update does not fit, and has not begun.*offload_optimizer="auto"'):
        fit(module, DATA, capped(build, 4.5, None, offload_optimizer=False), accelerator="cpu")
    assert torch.equal(weights(module), weights(build()))


def test_activations_get_the_room_of_the_state(tmp_path):
    build, data = partial(Heavy, step=pooled), clips(2, 48)
    with pytest.raises(SlicingError, match="optimizer state can wait on a disk"):
        fit(build(), data, capped(build, 4.2, None, checkpoint_activations=False), accelerator="cpu")
    callback = capped(build, 4.2, tmp_path, checkpoint_activations=False, offload_activations=False)
    got = fit(build(), data, callback, accelerator="cpu")
    assert got.reports[-1].offloaded_state
    assert distance(got.moved, fit(build(), data, accelerator="cpu").moved) < ROUNDING


@pytest.mark.parametrize("fused", [False, True])
def test_with_a_gradient_scaler_that_skips_an_update(fused, planned, tmp_path):
    def step(module, batch):
        return classify(module, batch) * (float("inf") if module.global_step == 1 else 1)

    def run(*callbacks):
        module = Heavy(partial(optim.Adam, fused=fused), depth=2, step=step, dtype=torch.float32)
        return fit(module, points(4, 4, 4, dtype=torch.float32), *callbacks, plugins=mixed("16-mixed", 2.0**8))

    assert_identical(run(MicroBatch(offload_optimizer=True, offload_dir=tmp_path)), run())
    assert len(planned) == 2 + fused


def test_two_optimizers_under_manual_optimization(planned, tmp_path):
    class Manual(Heavy):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.zero_grad()
                self.manual_backward(classify(self, batch))
                optimizer.step()

        def configure_optimizers(self):
            parameters = list(self.parameters())
            return optim.Adam(parameters[:10]), optim.Adafactor(parameters[8:])

    build = partial(Manual, automatic_optimization=False)
    fit_identically(build, MicroBatch(offload_optimizer=True, offload_dir=tmp_path))
    assert sum(sum(map(len, plan)) > 6 for plan in planned) == 2 * len(DATA)


class Decaying(optim.Adam):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data.mul_(0.99)
        return loss


@pytest.mark.parametrize("make", [optim.Adam, Decaying])
def test_hooks_see_what_they_see_in_stock_lightning(make, planned, tmp_path):
    def run(*callbacks):
        seen = []

        def note(when, optimizer, *_):
            parameters = optimizer.param_groups[0]["params"]
            if parameters[0] is module.body[1].weight:  # and no copy
                seen.append((when, sum(p.grad is not None for p in parameters), float(weights(module).sum())))

        def hooked(parameters):
            optimizer = make(parameters)
            optimizer.register_step_pre_hook(partial(note, "before"))
            optimizer.register_step_post_hook(partial(note, "after"))
            return optimizer

        module = Heavy(hooked, depth=2)
        with register_optimizer_step_post_hook(partial(note, "after any")):
            return fit(module, DATA, *callbacks), seen

    optim.Adam([nn.Parameter(torch.ones(1))])  # from now on its `step` calls the hooks for a subclass, too
    (got, seen), (want, expected) = run(MicroBatch(offload_optimizer=True, offload_dir=tmp_path)), run()
    assert_identical(got, want)
    assert planned
    if make is Decaying:  # the hooks of `super().step()` come in the middle of the outer call
        seen, expected = ([event for i, event in enumerate(each) if i % 6 not in (2, 3)] for each in (seen, expected))
    assert seen == expected


def test_the_user_can_read_and_edit_offloaded_state(tmp_path):
    def run(*callbacks):
        seen = []

        def meddle(trainer, module, *_):
            first, second = (trainer.optimizers[0].state[module.body[i].weight] for i in (4, 5))
            assert isinstance(first["exp_avg"], Stored) == bool(callbacks)
            seen.extend([first["exp_avg"].detach().norm(), copy.deepcopy(first["exp_avg_sq"])])
            with torch.inference_mode():
                seen.append(first["exp_avg"].t().reshape(-1)[:5].clone())
            first["exp_avg"][3:9].zero_()
            torch._foreach_mul_([first["exp_avg_sq"], second["exp_avg_sq"]], 2)
            second["exp_avg"] = second["exp_avg"] / 2

        return fit(Heavy(depth=2), DATA, *callbacks, LambdaCallback(on_train_batch_end=meddle)), seen

    (got, seen), (want, expected) = run(MicroBatch(offload_optimizer=True, offload_dir=tmp_path)), run()
    assert_identical(got, want)
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


class Counting(optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
        return super().step(closure)


class Normalising(optim.SGD):
    def step(self, closure=None):
        loss = closure() if closure else None
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1)
        super().step()
        return loss


@pytest.mark.parametrize("kind", [Counting, Normalising, optim.LBFGS])
def test_an_optimizer_whose_chunks_would_differ_is_refused_by_name(kind, tmp_path):
    build = partial(Heavy, kind if kind is optim.LBFGS else partial(kind, lr=0, momentum=0.9))
    for callback in (capped(build, 2.5, tmp_path), MicroBatch(offload_optimizer=True, offload_dir=tmp_path)):
        module = build()
        with pytest.raises(SlicingError, match=f"`{kind.__name__}` cannot be stepped in chunks"):
            fit(module, DATA, callback, accelerator="cpu")
        assert module.trainer.global_step == 0


class Wrapper(optim.Optimizer):
    """As timm's `Lookahead`, it has only some of the attributes of an optimizer."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, self.inner.defaults, self.inner.state
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()


def test_a_wrapper_is_left_alone_while_it_fits(tmp_path):
    build = partial(Heavy, Wrapper)
    fit_identically(build, MicroBatch())
    with pytest.raises(SlicingError, match="`Wrapper` cannot be stepped in chunks"):
        fit(build(), DATA, capped(build, 3, tmp_path), accelerator="cpu")


def test_refusals_say_what_does_not_fit(tmp_path):
    with pytest.raises(SlicingError, match=r"^The weights and their gradients do not fit"):
        fit(Heavy(), DATA, capped(Heavy, 1.5, tmp_path), accelerator="cpu")
    with pytest.raises(SlicingError, match=r"^The optimizer's state does not fit.*set `offload_dir`"):
        fit(Heavy(), DATA, capped(Heavy, 3, None), accelerator="cpu")
    with pytest.raises(SlicingError, match="nowhere to offload to"):
        fit(Heavy(), DATA, MicroBatch(offload_optimizer=True), accelerator="cpu")
    with pytest.raises(ValueError, match="`offload_optimizer` must be"):
        MicroBatch(offload_optimizer="half")


def test_checkpoints_are_plain_and_resume_with_the_state_offloaded(tmp_path):
    saver, resident = ModelCheckpoint(tmp_path, "last"), []
    first = fit(Heavy(), DATA, capped(Heavy, 2.5, tmp_path), saver, enable_checkpointing=True, accelerator="cpu")
    torch.save(states(first), late := io.BytesIO())  # after the fit
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)["optimizer_states"]
    torch.testing.assert_close(torch.load(io.BytesIO(late.getvalue()), weights_only=True), saved, rtol=0, atol=0)

    def count(trainer, _):
        tensors = (t for state in trainer.optimizers[0].state.values() for t in state.values())
        resident.append(sum(t.nbytes for t in tensors if not isinstance(t, Stored)))

    options = {"max_epochs": 2, "accelerator": "cpu"}
    callbacks = capped(Heavy, 2.5, tmp_path), LambdaCallback(on_train_start=count)
    got = fit(Heavy(), DATA, *callbacks, ckpt_path=tmp_path / "last.ckpt", **options)
    assert_identical(got, fit(Heavy(), DATA, **options))
    assert resident[0] < 0.5 * weights(Heavy()).nbytes


@pytest.mark.parametrize("updates", [1, 2])
def test_a_disk_that_fills_during_an_update_ends_the_run_after_it(updates, monkeypatch, tmp_path):
    class Filling(L.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if trainer.global_step == updates - 1:
                monkeypatch.setattr(FileStore, "_write", full)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    build = partial(Heavy, depth=1, width=250)
    module, want = build(), fit(build(), DATA[:updates], accelerator="cpu")
    with pytest.raises(SlicingError, match=r"state could not be offloaded.*No space left"):
        fit(module, DATA, capped(build, 2.6, tmp_path), Filling(), accelerator="cpu")
    assert torch.equal(weights(module), weights(want.module))
    state = module.trainer.optimizers[0].state_dict()["state"]
    torch.testing.assert_close(state, states(want)[0]["state"], rtol=0, atol=0)


def test_a_disk_that_is_too_small_is_found_before_the_first_update(monkeypatch, tmp_path):
    monkeypatch.setattr(FileStore, "capacity", lambda _: 1000)
    with pytest.raises(SlicingError, match=r"must go there, and 1000 B are free"):
        fit(Heavy(), DATA, capped(Heavy, 2.5, tmp_path), accelerator="cpu")


@pytest.mark.parametrize("memory", [None, 2.5])
def test_no_hook_or_thread_outlives_the_fit_and_no_file_the_state(memory, monkeypatch, tmp_path):
    files, retire = [], FileStore.retire
    monkeypatch.setattr(FileStore, "retire", lambda store: (files.append(store._file), retire(store)))
    callback = capped(Heavy, memory, tmp_path) if memory else MicroBatch(offload_optimizer=True, offload_dir=tmp_path)
    optimizer = fit(Heavy(), DATA, callback, accelerator="cpu").module.trainer.optimizers[0]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("slicewise")]
    assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks
    assert not list(tmp_path.iterdir())
    assert files[0].closed == (memory is None)
    optimizer.state.clear()
    assert files[0].closed


def test_edits_that_would_be_lost_are_refused(tmp_path):
    def edit(trainer, *_):
        average = next(iter(trainer.optimizers[0].state.values()))["exp_avg"]
        assert isinstance(average, Stored)
        average.data = average.data.to(average.device)
        assert torch.equal(torch.tensor(average.numpy()), average.clone().cpu())
        with pytest.raises(ValueError, match="read-only"):
            average.numpy()[0] = 0
        average.data = 3 * average.data

    callback = MicroBatch(offload_optimizer=True, offload_dir=tmp_path)
    with pytest.raises(SlicingError, match="Use `copy_`"):
        fit(Heavy(), DATA, callback, LambdaCallback(on_train_batch_end=edit))
