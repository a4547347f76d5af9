"""TruncatedBPTT against stock Lightning (full gradients) and against a loop written out by hand (truncated)."""

from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchmetrics import MeanAbsoluteError

from slicewise import MicroBatch, SlicedStrategy, SlicingError, TruncatedBPTT
from tests.support import (
    ROUNDING,
    Gate,
    assert_same_logs,
    distance,
    fit,
    fit_both,
    make_trainer,
    serve,
    weights,
    witness,
)

LENGTH, STEPS = 17, 5


def series(*sizes, length=LENGTH):
    chance, batches = torch.Generator().manual_seed(0), []
    for n in sizes or (7, 7, 4):
        lengths = torch.randint(1, length + 1, (n,), generator=chance)
        lengths[n // 2] = length
        x, y = (torch.randn(n, length, width, generator=chance).double() for width in (3, 2))
        mask = torch.arange(length) < lengths[:, None]
        batches.append({"x": x, "y": y, "end": y[:, -1].clone(), "lengths": lengths, "mask": mask})
    return batches


def note_input(layer, args):
    x = args[0]
    witness(x if torch.is_tensor(x) else torch.empty(int(x.batch_sizes[0]), len(x.batch_sizes), 0))  # as if padded


class Recurrent(L.LightningModule):
    def __init__(self, step, gate=None, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.step = gate or Gate(), step
        self.rnn, self.head = nn.LSTM(3, 6, 2, batch_first=True), nn.Linear(6, 2)
        self.cell, self.gru, self.start = nn.GRUCell(3, 6), nn.GRU(6, 6), nn.Parameter(torch.randn(6))
        self.rnn.register_forward_pre_hook(note_input)
        self.error = MeanAbsoluteError()
        for name, make in layers.items():
            setattr(self, name, make())
        self.double()

    def run(self, x):
        return self.rnn(self.gate(x))[0]

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    validation_step = training_step

    def predict_step(self, batch, batch_idx):
        return self.head(self.run(batch["x"]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


def every(m, b):
    return F.mse_loss(m.head(m.run(b["x"])), b["y"])


def masked(m, b):
    return ((m.head(m.run(b["x"])) - b["y"]).pow(2).sum(-1) * b["mask"]).sum() / b["mask"].sum().clamp(min=1)


def real(b):
    return torch.arange(b["x"].shape[1], device=b["x"].device) < b["lengths"][:, None]


def by_lengths(m, b):
    return (m.head(m.run(b["x"])) - b["y"])[real(b)].pow(2).mean()


def pack(x, lengths):
    return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


def packing(m, b):
    out, _ = pad_packed_sequence(m.rnn(pack(b["x"], b["lengths"]))[0], batch_first=True, total_length=b["x"].shape[1])
    return (m.head(out) - b["y"])[b["mask"]].pow(2).mean()


def cell_loop(m, b):
    state, loss = m.start.expand(len(b["x"]), 6), 0
    for x, y in zip(witness(b["x"]).unbind(1), b["y"].unbind(1), strict=True):
        state = m.cell(x, state)
        loss = loss + F.mse_loss(m.head(state), y)
    return loss / b["x"].shape[1]


def at_each_end(m, b, lengths):
    return F.mse_loss(m.head(m.run(b["x"])[torch.arange(len(lengths)), lengths - 1]), b["end"])


def two_denominators(m, b):
    error = (m.head(m.run(b["x"])) - b["y"]).pow(2)
    return error[b["mask"]].mean() + error.mean() + 0.1 * m.head.weight.pow(2).sum()


STEPS_OF = {
    "every": every,
    "summed over time": lambda m, b: 0.1 * (m.head(m.run(b["x"])) - b["y"]).pow(2).sum() / len(b["x"]),
    "masked": masked,
    "two denominators": two_denominators,
    "lengths": by_lengths,
    "packed in the step": packing,
    "cell in a loop": cell_loop,
    "two layers, one time-major": lambda m, b: F.mse_loss(
        m.head(m.gru(m.run(b["x"]).transpose(0, 1))[0]), b["y"].transpose(0, 1)
    ),
    "last": lambda m, b: F.mse_loss(m.head(m.run(b["x"])[:, -1]), b["end"]),
    "last by lengths": lambda m, b: at_each_end(m, b, b["lengths"]),
    "last by the mask": lambda m, b: at_each_end(m, b, b["mask"].sum(1)),
    "last of packed": lambda m, b: F.mse_loss(m.head(m.rnn(pack(b["x"], b["lengths"]))[1][0][-1]), b["end"]),
}


@pytest.mark.parametrize("name", STEPS_OF)
@pytest.mark.parametrize("size", [None, 3])
def test_the_full_gradient_is_that_of_stock(name, size):
    callbacks = [TruncatedBPTT(STEPS, gradient="full")] + ([MicroBatch(size)] if size else [])
    lengths = []

    def build():
        module = Recurrent(STEPS_OF[name])
        module.head.register_forward_pre_hook(lambda _, args: lengths.append(args[0].numel() // 6))
        return module

    fit_both(build, series(), *callbacks, route="windows")
    assert lengths[-1] <= (size or 7) * STEPS


def test_a_packed_batch_and_a_time_major_one():
    def packed(m, b):
        return F.mse_loss(m.head(m.rnn(b[0])[0].data), b[1].data)

    data = [(pack(b["x"], b["lengths"]), pack(b["y"], b["lengths"])) for b in series()]
    fit_both(
        lambda: Recurrent(packed), data, TruncatedBPTT(STEPS, gradient="full"), MicroBatch(size=4), route="windows"
    )
    data = [{"x": b["x"].transpose(0, 1), "y": b["y"].transpose(0, 1), "end": b["end"][:, 0]} for b in series()]
    major = lambda m, b: every(m, {key: b[key].transpose(0, 1) for key in "xy"}) + (0 * b["end"]).sum()  # noqa: E731
    fit_both(
        lambda: Recurrent(major),
        data,
        MicroBatch(size=4),
        TruncatedBPTT(STEPS, time_dim=0, gradient="full"),
        route="windows",
    )


def test_a_step_that_shifts_its_own_targets_needs_an_overlap():
    def shifting(m, b):
        return F.mse_loss(m.head(m.run(b["x"][:, :-1])), b["x"][:, 1:, :2])

    fit_both(lambda: Recurrent(shifting), series(), TruncatedBPTT(4, gradient="full", overlap=1), route="windows")
    with pytest.raises(SlicingError, match="overlap=1"):
        fit(Recurrent(shifting), series(), TruncatedBPTT(4))


def test_a_replay_draws_the_same_dropout_masks():
    def noisy(m, b):
        return F.mse_loss(m.head(F.dropout(m.run(b["x"]).contiguous(), 0.5)), b["y"])

    def by_hand(m, b):
        outputs = [F.dropout(window.contiguous(), 0.5) for window in m.run(b["x"]).split(STEPS, 1)]
        return F.mse_loss(m.head(torch.cat(outputs, 1)), b["y"])

    got = fit(Recurrent(noisy), series(), TruncatedBPTT(STEPS, gradient="full"), route="windows")
    assert distance(got.moved, fit(Recurrent(by_hand), series()).moved) < ROUNDING


@dataclass
class Memory:
    hidden: tuple
    steps: int


class Explicit(Recurrent):
    def training_step(self, batch, hiddens):
        out, hidden = self.rnn(self.gate(batch["x"]), hiddens and hiddens.hidden)
        return {"loss": F.mse_loss(self.head(out), batch["y"]), "hiddens": Memory(hidden, 1)}


def written_out(batches, each_updates=False, carry=False, epochs=1, most_updates=None):
    module = Recurrent(None)
    before, ([optimizer], [config]) = weights(module), module.configure_optimizers()
    for _ in range(epochs):
        state = None
        for b in batches:
            n = len(b["x"])
            state = tuple(F.pad(s, (0, 0, 0, n - s.shape[1])) for s in state) if carry and state else None
            for start in range(0, LENGTH, STEPS):
                x, y = b["x"][:, start : start + STEPS], b["y"][:, start : start + STEPS]
                out, state = module.rnn(x, state)
                state = tuple(s.detach() for s in state)
                (F.mse_loss(module.head(out), y) * (1 if each_updates else x.shape[1] / LENGTH)).backward()
                if (each_updates or start + STEPS >= LENGTH) and config["scheduler"].last_epoch != most_updates:
                    optimizer.step(), optimizer.zero_grad(), config["scheduler"].step()
    return weights(module) - before


@pytest.mark.parametrize("kind", [Recurrent, Explicit])
@pytest.mark.parametrize("update", ["batch", "window"])
@pytest.mark.parametrize("phase", [None, "backward"])
def test_carried_state_with_batches_of_other_sizes_and_retries(kind, update, phase):
    data, callbacks = series(2, 6, 6, 2), [TruncatedBPTT(STEPS, carry=True, update=update)]
    module = kind(every)
    if phase:
        module.head.register_forward_pre_hook(lambda _, args, gate=Gate(4, phase): gate(args[0]))  # noqa: B008
    got = fit(module, data, *callbacks, *[MicroBatch()] * bool(phase), max_epochs=2, route="windows")
    assert distance(got.moved, written_out(data, update == "window", carry=True, epochs=2)) < ROUNDING
    assert not phase or got.sizes[1] <= 4


def test_max_steps_counts_windows():
    got = fit(Recurrent(every), series(), TruncatedBPTT(STEPS, update="window"), max_steps=6, route="windows")
    assert got.module.global_step == 6
    assert distance(got.moved, written_out(series(), each_updates=True, most_updates=6)) < ROUNDING


def test_earlier_windows_keep_no_graph_when_only_the_end_is_scored():
    module, graphs = Recurrent(STEPS_OF["last"]), []
    module.rnn.register_forward_pre_hook(lambda _, args: graphs.append((args[0].shape[1], torch.is_grad_enabled())))
    fit(module, series(7), TruncatedBPTT(STEPS))
    assert graphs[-4:] == [(2, False), (5, False), (5, False), (5, True)]


@pytest.mark.parametrize("kind", [Recurrent, Explicit])
def test_carried_state_survives_a_checkpoint_and_evaluation(tmp_path, kind):
    data = series(7, 7, 7, 4)

    class Resumable:
        position = 0

        def __iter__(self):
            while self.position < 4:
                self.position += 1
                yield data[self.position - 1]

        def __len__(self):
            return 4

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    options = {"validation": series(3), "val_check_interval": 3}
    first = fit(
        kind(every),
        Resumable(),
        TruncatedBPTT(STEPS, carry=True),
        saver,
        enable_checkpointing=True,
        **options,
        route="windows",
    )
    assert distance(first.moved, written_out(data, carry=True)) < ROUNDING
    state = torch.load(tmp_path / "step=2.ckpt", weights_only=True)["callbacks"]["TruncatedBPTT"]
    assert state["version"] == 1
    second = fit(
        kind(every), Resumable(), TruncatedBPTT(STEPS, carry=True), ckpt_path=tmp_path / "step=2.ckpt", route="windows"
    )
    assert len(second.reports) == 2
    assert distance(weights(second.module), weights(first.module)) < ROUNDING


def reporting(m, b):
    out = m.head(m.run(b["x"]))
    loss = (out - b["y"])[b["mask"]].pow(2).mean()
    m.error(out, b["y"])
    values = {"loss": loss, "error": m.error, "size": out.abs().mean(), "real": b["mask"].sum().double()}
    m.log_dict(
        {f"{m.training} {k}": v for k, v in values.items() if m.training or k != "error"},
        on_epoch=True,
        batch_size=len(out),
    )
    return {"loss": loss, "out": out.detach()}


def reporting_the_end(m, b):
    out = m.head(m.run(b["x"])[:, -1])
    m.log(f"{m.training} error", m.error(out, b["end"]), on_epoch=True)
    m.log(f"{m.training} total", m.error.total.double())
    return {"loss": F.mse_loss(out, b["end"]), "out": out.detach()}


@pytest.mark.parametrize("step", [reporting, reporting_the_end])
@pytest.mark.parametrize("size", ["auto", 3])
def test_logs_metrics_and_outputs_are_those_of_the_whole_sequence(step, size):
    callbacks = TruncatedBPTT(STEPS, gradient="full"), MicroBatch(size)
    got, want = fit_both(lambda: Recurrent(step), series(), *callbacks, validation=series(5, 4), route="windows")
    assert_same_logs(got, want)
    torch.testing.assert_close(got.outputs, want.outputs)


def test_logs_of_window_updates_cover_the_whole_sequence():
    class Still(Recurrent):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    got, want = (
        fit(Still(reporting), series(), TruncatedBPTT(STEPS, update="window"), route="windows"),
        fit(Still(reporting), series()),
    )
    assert_same_logs(got, want)
    torch.testing.assert_close(got.outputs, want.outputs)


def test_an_untrained_model_is_not_taken_for_one_that_scores_the_end():
    def flat(m, b):
        m.log("loss", (7 + 0.03 * m.head(m.run(b["x"]))).mean().float())

    def validate(*callbacks):
        return make_trainer(*callbacks).validate(
            Recurrent(flat).float(), serve([{"x": b["x"].float()} for b in series()]), verbose=False
        )

    torch.testing.assert_close(validate(TruncatedBPTT(STEPS)), validate(), rtol=5e-7, atol=0)


@pytest.mark.parametrize("strategy", ["auto", "sliced"])
def test_predictions_are_joined_along_time(strategy):
    module, lengths = Recurrent(None), []
    module.rnn.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[:2]))
    trainer = make_trainer(TruncatedBPTT(STEPS), MicroBatch(size=4), strategy=strategy)
    torch.testing.assert_close(
        trainer.predict(module, serve(series())), make_trainer().predict(Recurrent(None), serve(series()))
    )
    assert lengths[-1] == (4, 2)


def test_only_windows_reach_the_device():
    shapes = []

    class Noting(Recurrent):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            shapes.append(batch["x"].shape[1])
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

    got = fit(
        Noting(every), series(), TruncatedBPTT(STEPS, gradient="full"), strategy=SlicedStrategy(2), route="windows"
    )
    assert max(shapes) == STEPS
    assert distance(got.moved, fit(Recurrent(every), series()).moved) < ROUNDING


def across_time(m, b):
    return F.mse_loss(m.head(m.conv(m.run(b["x"]).transpose(1, 2)).transpose(1, 2)), b["y"])


def attending(m, b):
    out = m.run(b["x"])
    return F.mse_loss(m.head(m.attention(out, out, out)[0]), b["y"])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (across_time, "`conv`"),
        (attending, "`attention`"),
        (lambda m, b: F.mse_loss(m.head(m.run(b["x"]).mean(1)), b["end"]), "pooling"),
        (lambda m, b: F.mse_loss(m.head(m.run(b["x"]) + m.run(-b["x"])), b["y"]), "hiddens"),
        (lambda m, b: every(m, b).sqrt(), "Sqrt"),
        (lambda m, b: F.mse_loss(m.head(m.run(b["x"]))[:, -6:], b["y"][:, -6:]), "where in the sequence"),
        (lambda m, b: every(m, {"x": b["x"][:, :8], "y": b["y"][:, :8]}), "where in the sequence"),
        (
            lambda m, b: ((m.head(m.run(b["x"]))[..., 0] * real(b)).sum(1) / b["lengths"]).mean(),
            "Windows would change",
        ),
    ],
)
def test_what_windows_would_change_is_refused(step, reason):
    layers = {
        "conv": lambda: nn.Conv1d(6, 6, 3, padding=1),
        "attention": lambda: nn.MultiheadAttention(6, 1, batch_first=True),
    }
    with pytest.raises(SlicingError, match=reason):
        fit(Recurrent(step, **layers), series(), TruncatedBPTT(STEPS))


def flattening(m, b):
    m.rnn.flatten_parameters()
    for parameter in m.rnn.parameters() if m.device.type == "cpu" else ():  # what that does under cuDNN
        parameter.data = parameter.data.clone()
    return every(m, b)


@pytest.mark.parametrize("windows", [False, True])
def test_flattening_the_weights_in_the_step_changes_no_state(windows):
    callbacks = [MicroBatch(3), *[TruncatedBPTT(STEPS, gradient="full")] * windows]
    fit_both(lambda: Recurrent(flattening), series(), *callbacks, route="windows" if windows else "slices")


def test_recurrent_weights_that_the_step_replaces_are_state():
    def shrinking(m, b):
        m.rnn.weight_hh_l0.data = m.rnn.weight_hh_l0.data * 0.9
        return every(m, b)

    fit_both(lambda: Recurrent(shrinking), series(), MicroBatch(3), route="recompute")


def test_a_loss_that_compares_samples_runs_in_windows_but_not_in_slices():
    def contrast(m, b):
        z = m.run(b["x"])[:, -1]
        return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device).flip(0))

    fit_both(
        lambda: Recurrent(contrast), series(), TruncatedBPTT(STEPS, gradient="full"), MicroBatch(), route="windows"
    )
    with pytest.raises(SlicingError, match="compares"):
        fit(Recurrent(contrast), series(), TruncatedBPTT(STEPS), MicroBatch(size=3))


@pytest.mark.parametrize(
    ("arguments", "options", "step"),
    [
        ({"gradient": "full"}, {}, every),
        ({"loss": "last"}, {}, every),
        ({}, {"accumulate_grad_batches": 2}, every),
        ({}, {}, STEPS_OF["last"]),
    ],
)
def test_window_updates_are_refused_where_they_have_no_meaning(arguments, options, step):
    with pytest.raises(SlicingError, match='update="window"'):
        fit(Recurrent(step), series(), TruncatedBPTT(STEPS, update="window", **arguments), **options)


def test_evaluation_does_not_count_the_overlap():
    def shifting(m, b):
        m.log("loss", F.mse_loss(m.head(m.run(b["x"][:, :-1])), b["x"][:, 1:, :2]), batch_size=1)

    module, lengths = Recurrent(shifting), []
    module.rnn.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    got = make_trainer(TruncatedBPTT(5, overlap=1)).validate(module, serve(series()), verbose=False)
    torch.testing.assert_close(got, make_trainer().validate(Recurrent(shifting), serve(series()), verbose=False))
    assert max(lengths[-4:]) == 5


def test_a_step_that_keeps_the_state_on_the_module():
    def step(m, b):
        m.hidden = tuple(b["x"].new_zeros(2, len(b["x"]), 6) for _ in range(2))
        out, m.hidden = m.rnn(b["x"], m.hidden)
        return F.mse_loss(m.head(out), b["y"])

    fit_both(
        lambda: Recurrent(step), series(), TruncatedBPTT(STEPS, gradient="full"), MicroBatch(size=3), route="windows"
    )


@pytest.mark.parametrize("steps", [2, 5, 6])
def test_a_packing_tagger_with_ignored_labels_whose_first_batch_has_no_padding(steps):
    def step(m, b):
        out, _ = pad_packed_sequence(m.rnn(pack(b[0], b[2]))[0], batch_first=True)
        return F.cross_entropy(m.head(out).transpose(1, 2), b[1])

    data = series(*[5] * 5)
    for b in data[:3]:
        b["lengths"][:], b["mask"][:] = LENGTH, True
    data = [(b["x"], (b["y"][..., 0] > 0).long().masked_fill(~b["mask"], -100), b["lengths"]) for b in data]
    fit_both(lambda: Recurrent(step), data, TruncatedBPTT(steps, gradient="full"), route="windows")


@pytest.mark.parametrize("last", [False, True])
def test_classes_are_not_taken_for_lengths(last):
    def step(m, b):
        out = m.head(m.run(b[0]))
        return F.cross_entropy(out[:, -1], b[1] - 1) if last else (out * F.one_hot(b[1] - 1, 2)[:, None]).pow(2).mean()

    data = [(b["x"], 1 + b["lengths"] % 2) for b in series(length=40)]
    fit_both(lambda: Recurrent(step), data, TruncatedBPTT(16, gradient="full"), route="windows")
