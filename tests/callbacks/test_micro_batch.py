"""MicroBatch leaves everything around the step as stock Lightning has it."""

import copy
import csv
import gc
import pickle
import weakref

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn

from slicewise import MicroBatch, SlicingError
from tests.support import (
    ROUNDING,
    Gate,
    Net,
    assert_route,
    classify,
    distance,
    fit,
    fit_both,
    make_trainer,
    mixed,
    points,
    sequences,
    serve,
)


def tokens(m, batch):
    return F.cross_entropy(m.body(batch[0]).transpose(1, 2), batch[1])


@pytest.mark.parametrize(
    "options", [{"accumulate_grad_batches": 3}, {"gradient_clip_val": 0.02}, {"precision": "64-true"}], ids=str
)
def test_trainer_options(options):
    got, want = fit_both(lambda: Net(tokens), sequences(), MicroBatch(size=4), **options, route="slices")
    assert got.module.global_step == want.module.global_step
    assert got.sizes == [4] * 4


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_batch_that_fits_is_bit_identical(precision):
    def run(*callbacks):
        plugins = [] if precision == "32-true" else [mixed(precision, 512.0)]
        module = Net(classify, nn.Dropout(0.2), nn.BatchNorm1d(12), dtype=torch.float32)
        fit(module, points(dtype=torch.float32), *callbacks, plugins=plugins, accumulate_grad_batches=3)
        return module.state_dict()

    torch.testing.assert_close(run(MicroBatch()), run(), rtol=0, atol=0)


def test_the_scaler_does_not_back_off_when_the_first_slice_scores_nothing():
    data = sequences(40, 40, length=60, dtype=torch.float32)
    for _, y in data:
        y[:5] = -100

    def run(*callbacks):
        plugin = mixed("16-mixed", 2.0**15)
        return fit(Net(tokens, dtype=torch.float32), data, *callbacks, plugins=plugin), plugin.scaler.get_scale()

    (got, scale), (want, stock_scale) = run(MicroBatch(size=5)), run()
    assert distance(got.moved, want.moved) < 0.01
    assert scale == stock_scale
    assert_route(got, ["counted slices", "slices"])


def test_lbfgs_and_schedulers():
    class SecondOrder(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.LBFGS(self.parameters(), max_iter=3, line_search_fn="strong_wolfe")
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]

    fit_both(lambda: SecondOrder(tokens), sequences(), MicroBatch(size=5), bound=1e-7, route="slices")


@pytest.mark.parametrize(("size", "route"), [(5, "slices"), ("auto", "whole")])
def test_overridden_backward(size, route):
    class Halved(Net):
        def backward(self, loss):
            (0.5 * loss).backward(retain_graph=True)
            (0.25 * loss).backward()

    fit_both(Halved, points(), MicroBatch(size), route=route)


@pytest.mark.parametrize("recompute", ["auto", True])
def test_parameter_hooks_fire_once_and_unused_parameters_get_no_gradient(recompute):
    calls = []

    def build():
        module = Net(spare=nn.Parameter(torch.ones(1)))
        module.body[1].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        module.body[1].bias.register_post_accumulate_grad_hook(lambda _: calls.append(module.spare.grad))
        return module

    fit_both(
        build, points(), MicroBatch(size=5, recompute=recompute), route="slices" if recompute == "auto" else "recompute"
    )
    assert calls == [None] * 8


def test_optimized_tensors_outside_the_module_and_sparse_gradients():
    def run(*callbacks, route=None):
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)

        class Outside(Net):
            def configure_optimizers(self):
                return torch.optim.SGD([*self.parameters(), scale], lr=0.1)

        def step(m, batch):
            out = m.body(m.table(batch[1].clamp(min=0))) * scale
            return F.cross_entropy(out.transpose(1, 2), batch[1])

        torch.manual_seed(0)
        moved = fit(Outside(step, table=nn.Embedding(6, 4, sparse=True)), sequences(), *callbacks, route=route).moved
        return torch.cat([moved, scale.detach()[None] - 1])

    assert distance(run(MicroBatch(size=5), route="slices"), run()) < ROUNDING
    assert distance(run(MicroBatch(size=5, recompute=True), route="recompute"), run()) < ROUNDING


@pytest.mark.parametrize(("size", "route"), [(5, "recompute"), ("auto", "whole")])
def test_a_step_that_zeroes_gradients_or_runs_a_backward_pass_of_its_own(size, route):
    def adversarial(m, batch):
        m.zero_grad()
        x = batch[0].clone().requires_grad_()
        classify(m, (x, batch[1])).backward()
        return classify(m, (batch[0] + 0.1 * x.grad.sign(), batch[1]))

    fit_both(lambda: Net(adversarial), points(), MicroBatch(size), route=route)


def test_a_graph_that_was_made_before_the_step():
    class Early(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.warp(batch[0]).tanh(), batch[1]

    def build():
        torch.manual_seed(1)
        return Early(warp=nn.Linear(4, 4))

    for size, route in ((5, "recompute"), ("auto", "whole")):
        fit_both(build, points(), MicroBatch(size), route=route)


def test_gradients_are_handed_over_without_a_copy():
    addresses = []

    class Watched(Net):
        def on_before_backward(self, loss):
            addresses.append(loss.grad_fn.next_functions[0][0].handover.sums[0].data_ptr())

        def on_after_backward(self):
            addresses.append(self.body[1].weight.grad.data_ptr())

    fit(Watched(), points(19), MicroBatch(size=5), route="slices")
    assert addresses[0] == addresses[1]


@pytest.mark.parametrize("step", [classify, lambda m, batch: m.body(batch[0]).std(0).mean()])
def test_nothing_of_a_batch_outlives_it(step):
    alive, refs = [], []

    def noting(m, batch):
        refs.append(weakref.ref(batch[0].untyped_storage()))
        return step(m, batch)

    class Census(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            alive.append(sum(ref() is not None for ref in refs))

    class Fresh:
        def __iter__(self):
            return (points(19, seed=seed)[0] for seed in range(5))

        def __len__(self):
            return 5

    gc.disable()
    try:
        make_trainer(MicroBatch(), Census()).fit(Net(noting, Gate(5, "backward")), Fresh())
    finally:
        gc.enable()
    assert alive == [0] * 5


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_several_loaders_of_unequal_batch_size(mode):
    def step(m, batch):
        return classify(m, batch["labelled"]) + m.body(batch["other"][0]).pow(2).mean()

    def run(*callbacks):
        loaders = CombinedLoader({"labelled": serve(points(7, 7)), "other": serve(points(20, 20, 20))}, mode)
        return fit(Net(step), loaders, *callbacks)

    got = run(MicroBatch(size=6))
    assert distance(got.moved, run().moved) < ROUNDING
    assert max(got.module.gate.seen()) <= 6
    assert got.routes[-1] == "counted slices"
    assert_route(got, got.routes)


@pytest.mark.parametrize("whole_module", [False, True])
@pytest.mark.parametrize("coupled", [False, True])
def test_compiled_models_see_few_shapes(whole_module, coupled):
    graphs, rows = [], []

    def backend(graph, _):
        def run(*args):
            rows.extend(len(arg) for arg in args if torch.is_tensor(arg) and arg.ndim == 3)
            return graph.forward(*args)

        graphs.append(graph)
        return run

    class Compiled(Net):
        def forward(self, x):
            return self.body[1:](x) if whole_module else self.inner(x)

    def step(m, batch):
        out = m(batch[0])
        return F.cross_entropy(out.transpose(1, 2), batch[1]) + (out.std(0).mean() if coupled else 0)

    def build(compiled):
        module = Compiled(step)
        module.inner = module.body[1:]
        if compiled and not whole_module:
            module.inner = torch.compile(module.inner, backend=backend)
        if compiled and whole_module:
            return torch.compile(module, backend=backend)
        return module

    torch.compiler.reset()
    data = sequences(19, 19, 18, 17, 19, 11)
    got = fit(build(True), data, MicroBatch(size=5))
    assert distance(got.moved, fit(build(False), data).moved) < ROUNDING
    assert got.routes == ["recompute" if coupled else "slices"] * len(data)
    assert 1 <= len(graphs) <= 4
    assert max(rows[-3:]) <= 5


def test_the_module_can_be_copied_and_pickled_at_any_time():
    class Plain(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(4, 6), nn.Tanh()).double()

        def training_step(self, batch, batch_idx):
            return classify(self, batch) + self.body(batch[0]).std()

        def on_train_batch_end(self, *_):
            assert not {"log", "forward", "training_step"} & (vars(self).keys() | vars(self.body).keys())
            copy.deepcopy(self)

        configure_optimizers = Net.configure_optimizers

    trainer = make_trainer(pickle.loads(pickle.dumps(MicroBatch(size=5))))
    trainer.fit(Plain(), serve(points()))
    assert "training_step" not in vars(trainer.strategy)


def test_the_slice_size_is_shown_and_logged(tmp_path, said):
    trainer = make_trainer(MicroBatch(size=5), logger=CSVLogger(tmp_path), log_every_n_steps=1)
    trainer.fit(Net(), serve(points(20, 20, 20, 8)))
    assert trainer.progress_bar_metrics["slice_size"] == 4
    with next(tmp_path.rglob("metrics.csv")).open() as rows:
        assert [row["slice_size"] for row in csv.DictReader(rows)] == ["5.0", "5.0", "5.0", "4.0"]
    assert said == ["slicewise: training: a batch of 20 runs as 4 slices of up to 5."]


def test_a_checkpoint_has_the_first_format_and_a_later_one_is_refused(tmp_path):
    first = make_trainer(MicroBatch(size=5))
    first.fit(Net(), serve(points()))
    first.save_checkpoint(tmp_path / "a.ckpt")
    state = torch.load(tmp_path / "a.ckpt", weights_only=True)["callbacks"]["MicroBatch"]
    assert state == {"version": 1, "coupled": None}
    with pytest.raises(SlicingError, match="Upgrade"):
        MicroBatch().load_state_dict({"version": 2})


@pytest.mark.parametrize("size", [5, "auto"])
def test_other_errors_pass_through_untouched(size):
    error = KeyError("mine")

    def step(m, batch):
        if m.global_step == 3:
            raise error
        return classify(m, batch)

    trainer = make_trainer(MicroBatch(size))
    with pytest.raises(KeyError) as caught:
        trainer.fit(Net(step), serve(points()))
    assert caught.value is error
    assert "training_step" not in vars(trainer.strategy)


def test_an_exhausted_iterator_does_not_end_the_epoch_in_silence():
    extra = iter(range(4))
    with pytest.raises(SlicingError, match="StopIteration"):
        fit(Net(lambda m, batch: classify(m, batch) + next(extra)), points(), MicroBatch(size=5))


def test_an_object_that_cannot_be_cut_is_refused_only_when_it_must_be():
    class Box:
        def __init__(self, x):
            self.x = x

    def step(m, batch):
        return classify(m, (batch["box"].x.to(m.device), batch["y"]))

    data = [{"box": Box(x), "y": y} for x, y in points()]
    fit_both(lambda: Net(step), data, MicroBatch(), route="whole")
    got = fit(Net(step, Gate(5)), data, MicroBatch(), route="recompute", rows=5)
    assert distance(got.moved, fit(Net(step), data).moved) < ROUNDING
    with pytest.raises(SlicingError, match=r"'box'.*register_splitter"):
        fit(Net(step, Gate(5)), data, MicroBatch(recompute=False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 2.5}, "size"),
        ({"size": True}, "size"),
        ({"memory": 0.8}, '"80%"'),
        ({"memory": 6}, "6GiB"),
        ({"memory": "120%"}, "100%"),
        ({"reduction": "avg"}, "reduction"),
        ({"reduction": "no.such.function"}, "imported"),
        ({"recompute": 3}, "recompute"),
        ({"batch_dim": {0.1: 1}}, "Quote it"),
        ({"trim_padding": 0.1}, "Quote it"),
        ({"trim_padding": "mask", "recompute": True}, "Drop one"),
    ],
    ids=str,
)
def test_bad_arguments_name_the_cure(arguments, message):
    with pytest.raises(ValueError, match=message):
        MicroBatch(**arguments)


def test_bad_combinations_are_refused():
    with pytest.raises(SlicingError, match="more than one MicroBatch"):
        fit(Net(), points(), MicroBatch(), type("Mine", (MicroBatch,), {})())
    with pytest.raises(SlicingError, match=r"'images'.*'0', '1'"):
        fit(Net(), points(), MicroBatch(batch_dim={"images": 1}))
