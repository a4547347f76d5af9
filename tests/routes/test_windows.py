"""TruncatedBPTT against stock Lightning (full gradients) and against a loop written out by hand (truncated)."""

import math
import random
from dataclasses import dataclass
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import vector_to_parameters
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
    in_trial,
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
    if not torch.is_tensor(x):  # as if padded
        x = SimpleNamespace(shape=torch.Size((len(x.sorted_indices), len(x.batch_sizes), 0)))
    witness(x)


class Recurrent(L.LightningModule):
    def __init__(self, step, gate=None, depth=1, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.step = gate or Gate(), step
        self.rnn, self.head = nn.LSTM(3, 6, depth, batch_first=True), nn.Linear(6, 2)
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


def each_step(m, b):
    """The errors of the samples at one step after another, and which of them are real."""
    state = None
    for x, y, mask in zip(witness(b["x"]).unbind(1), b["y"].unbind(1), b["mask"].unbind(1), strict=True):
        state = m.cell(x, state)
        yield (m.head(state) - y).pow(2).mean(1), mask


def errors(m, b):
    return (m.head(m.run(b["x"])) - b["y"]).pow(2).mean(2)


def errors_of_inputs(m, b):
    return (b["x"] * m.start[:3]).pow(2).mean((1, 2)).mean()


def masked_loop(m, b):
    steps = list(each_step(m, b))
    return sum((error * mask).sum() for error, mask in steps) / sum(mask.sum() for _, mask in steps)


def at_each_end(m, b, lengths):
    return F.mse_loss(m.head(m.run(b["x"])[torch.arange(len(lengths)), lengths - 1]), b["end"])


def two_denominators(m, b):
    error = (m.head(m.run(b["x"])) - b["y"]).pow(2)
    return error[b["mask"]].mean() + error.mean() + 0.1 * m.head.weight.pow(2).sum()


STEPS_OF = {
    "every": every,
    "summed over time": lambda m, b: 0.1 * (m.head(m.run(b["x"])) - b["y"]).pow(2).sum() / len(b["x"]),
    "masked": masked,
    "summed and averaged by sample": lambda m, b: 0.1 * errors(m, b).sum(1).mean() + errors_of_inputs(m, b),
    "root of the mean": lambda m, b: every(m, b).sqrt(),
    "loop, stacked": lambda m, b: torch.stack([error.mean() for error, _ in each_step(m, b)]).mean(),
    "loop, divided inside": lambda m, b: sum((error / b["x"].shape[1]).mean() for error, _ in each_step(m, b)),
    "loop, masked": masked_loop,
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


IN_ONE_SLICE = ("two denominators", "packed in the step", "cell in a loop", "last by lengths")


@pytest.mark.parametrize(("name", "size"), [(name, 3) for name in STEPS_OF] + [(name, None) for name in IN_ONE_SLICE])
def test_the_full_gradient_is_that_of_stock(name, size):
    callbacks = [TruncatedBPTT(STEPS, gradient="full")] + ([MicroBatch(size)] if size else [])
    lengths = []

    def build():
        module = Recurrent(STEPS_OF[name], depth=2 if name in ("every", "last of packed") else 1)
        module.head.register_forward_pre_hook(lambda _, args: lengths.append(args[0].numel() // 6))
        return module

    fit_both(build, series(5, 4, length=12), *callbacks, route="windows")
    assert lengths[-1] <= (size or 5) * STEPS


def test_a_term_that_is_zero_on_the_checked_samples_is_still_averaged_over_time():
    data = series(7, 7, 7)
    for index, b in enumerate(data):
        b["rare"] = torch.zeros(7, LENGTH).double()
        b["rare"][1, 3] = index
    data = [{key: b[key] for key in ("x", "y", "rare")} for b in data]

    def step(m, b):
        error = errors(m, b)
        return error.mean() + (error * b["rare"]).mean(1).sum()

    fit_both(lambda: Recurrent(step), data, TruncatedBPTT(STEPS, gradient="full"), route="windows")


def test_python_reads_the_sums_of_each_step_in_a_loop():
    def step(m, b):
        losses = [error[mask].mean() for error, mask in each_step(m, b) if mask.any()]
        m.log("sum", sum(loss.item() for loss in losses))
        return 0.1 * sum(losses)

    data = series(5, 5)
    data[1]["mask"][:, 7] = False
    assert_same_logs(*fit_both(lambda: Recurrent(step), data, TruncatedBPTT(STEPS, gradient="full"), route="windows"))
    with pytest.raises(SlicingError, match="at each time step"):
        fit(Recurrent(step), data, TruncatedBPTT(STEPS), MicroBatch(2))


@pytest.mark.parametrize("name", ["last by lengths", "last of packed"])
def test_a_slice_of_sequences_that_are_shorter_than_a_window(name):
    data = series(6)
    data[0]["lengths"][:3] = torch.tensor([2, 4, 3])
    data = [{key: b[key] for key in ("x", "end", "lengths")} for b in data]
    callbacks = TruncatedBPTT(STEPS, gradient="full"), MicroBatch(3)
    fit_both(lambda: Recurrent(STEPS_OF[name]), data, *callbacks, route="windows")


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


@pytest.mark.parametrize("size", ["auto", 3])
def test_a_checkpointed_block_runs_again_from_the_carried_state(size):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(3, 6, batch_first=True)

        def forward(self, x):
            return self.rnn(witness(x))[0].tanh()

    def build():
        return Recurrent(lambda m, b: F.mse_loss(m.head(m.block(b["x"])), b["y"]), block=Block)

    callbacks = TruncatedBPTT(STEPS, gradient="full"), MicroBatch(size, checkpoint_activations=["block"])
    fit_both(build, series(6), *callbacks, route="windows")


def test_a_batch_whose_sequences_all_end_early_is_not_taken_for_one_that_scores_the_end():
    data = series(5, 5)
    data[0]["mask"][:, 4:] = False
    data = [{key: b[key] for key in ("x", "y", "mask")} for b in data]
    fit_both(lambda: Recurrent(masked), data, TruncatedBPTT(STEPS, gradient="full"), route="windows")


def test_a_replay_has_the_attention_kernel_of_its_window():
    def step(m, b):
        out = m.run(b["x"]).reshape(-1, 1, 2, 3)  # attention within each time step
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(out, out, out)
        return F.mse_loss(m.head(out.view(len(b["x"]), -1, 6)), b["y"])

    fit_both(lambda: Recurrent(step), series(4), TruncatedBPTT(STEPS, gradient="full"), route="windows")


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


def written_out(batches, each_updates=False, carry=False, epochs=1, most_updates=None, depth=1):
    module = Recurrent(None, depth=depth)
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


@pytest.mark.parametrize(
    ("kind", "update", "phase"),
    [
        (Recurrent, "batch", None),
        (Explicit, "window", None),
        (Recurrent, "window", "backward"),
        (Explicit, "batch", "backward"),
    ],
)
def test_carried_state_with_batches_of_other_sizes_and_retries(kind, update, phase):
    data, callbacks = series(2, 6, 6, 2), [TruncatedBPTT(STEPS, carry=True, update=update)]
    module = kind(every, depth=2)
    if phase:
        module.head.register_forward_pre_hook(lambda _, args, gate=Gate(4, phase): gate(args[0]))  # noqa: B008
    got = fit(module, data, *callbacks, *[MicroBatch()] * bool(phase), max_epochs=2, route="windows")
    assert distance(got.moved, written_out(data, update == "window", carry=True, epochs=2, depth=2)) < ROUNDING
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
    values |= {"read": loss.item(), "percent": 100 * loss.item(), "count": float(b["mask"].sum())}
    m.log_dict(
        {f"{m.training} {k}": v for k, v in values.items() if m.training or k != "error"},
        on_epoch=True,
        batch_size=len(out),
    )
    return {"loss": loss, "out": out.detach()}


def reporting_the_end(m, b):
    out = m.head(m.run(b["x"])[:, -1])
    m.log(f"{m.training} error", m.error(out, b["end"]), on_epoch=True)
    return {"loss": F.mse_loss(out, b["end"]), "out": out.detach()}


@pytest.mark.parametrize(("step", "size"), [(reporting, "auto"), (reporting, 3), (reporting_the_end, 3)])
def test_logs_metrics_and_outputs_are_those_of_the_whole_sequence(step, size):
    callbacks = TruncatedBPTT(STEPS, gradient="full"), MicroBatch(size)
    got, want = fit_both(lambda: Recurrent(step), series(7, 4), *callbacks, validation=series(5), route="windows")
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


@pytest.mark.parametrize("steps", [1, 3])
def test_numbers_that_grow_with_time_in_slices_and_equal_windows(steps):
    def step(m, b):
        loss = every(m, b)
        m.log_dict({"positions": float(b["mask"].numel()), "summed": loss.item() * b["x"].shape[1]})
        return loss

    callbacks = TruncatedBPTT(steps, gradient="full"), MicroBatch(2)
    assert_same_logs(*fit_both(lambda: Recurrent(step), series(4, length=6), *callbacks, route="windows"))


def test_the_size_of_a_selection_adds_up_over_windows():
    def step(m, b):
        chosen = errors(m, b)[b["mask"]]
        m.log("tokens", float(len(chosen)))
        return chosen.mean()

    windows = TruncatedBPTT(STEPS, gradient="full")
    assert_same_logs(*fit_both(lambda: Recurrent(step), series(5, 4), windows, route="windows"))


def test_a_log_is_never_guessed():
    def logging(number):
        def step(m, b):
            loss = masked(m, b)
            m.log("number", number(loss, b))
            return loss

        return lambda: Recurrent(step)

    perplexity = logging(lambda loss, _: math.exp(loss.item()))
    assert_same_logs(*fit_both(perplexity, series(5, 5), TruncatedBPTT(STEPS, gradient="full"), route="windows"))
    with pytest.raises(SlicingError, match="the log `number`"):
        fit(perplexity(), series(5), TruncatedBPTT(STEPS, update="window"))
    with pytest.raises(SlicingError, match="the log `number`"):  # an average of the windows' is close, and wrong
        fit(logging(lambda _, b: 1e6 + b["x"].median())(), series(5), TruncatedBPTT(STEPS))


def test_the_module_changes_once_for_each_batch():
    def counting(m, b):
        m.calls += 1
        return every(m, b) + m.norm(b["end"]).pow(3).mean()

    def build(step):
        return Recurrent(step, calls=int, norm=lambda: nn.BatchNorm1d(2))

    got, want = fit_both(lambda: build(counting), series(5, 5), TruncatedBPTT(STEPS, gradient="full"), route="windows")
    assert got.module.calls == 2
    torch.testing.assert_close(got.module.norm.state_dict(), want.module.norm.state_dict())
    with pytest.raises(SlicingError, match=r"changes `calls`.*once for each window"):
        fit(build(counting), series(5), TruncatedBPTT(STEPS, update="window"))

    def keeping(m, b):
        m.size = b["x"].abs().mean()
        return every(m, b) + m.norm(b["end"]).pow(3).mean()

    got = fit(build(keeping), series(5, 5), TruncatedBPTT(STEPS, update="window"), route="windows")
    torch.testing.assert_close(got.module.size.cpu(), series(5, 5)[1]["x"].abs().mean())
    torch.testing.assert_close(got.module.norm.running_var, want.module.norm.running_var)


def test_an_untrained_model_is_not_taken_for_one_that_scores_the_end():
    def flat(m, b):
        m.log("loss", (7 + 0.03 * m.head(m.run(b["x"]))).mean().float())

    def validate(*callbacks):
        return make_trainer(*callbacks).validate(
            Recurrent(flat, depth=2).float(), serve([{"x": b["x"].float()} for b in series()]), verbose=False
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


def test_only_windows_and_two_checked_sequences_reach_the_device():
    shapes = []

    class Noting(Recurrent):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            shapes.append((*batch["x"].shape[:2], in_trial()))
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

    got = fit(
        Noting(every), series(), TruncatedBPTT(STEPS, gradient="full"), strategy=SlicedStrategy(2), route="windows"
    )
    assert {shape for shape in shapes if shape[1] > STEPS} == {(2, LENGTH, True)}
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
        (lambda m, b: F.mse_loss(m.head(m.norm(m.run(b["x"]).mT).mT), b["y"]), "`norm`"),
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
        "norm": lambda: nn.BatchNorm1d(6),
        "conv": lambda: nn.Conv1d(6, 6, 3, padding=1),
        "attention": lambda: nn.MultiheadAttention(6, 1, batch_first=True),
    }
    with pytest.raises(SlicingError, match=reason):
        fit(Recurrent(step, **layers), series(), TruncatedBPTT(STEPS))


def early_steps(error):
    return error[:, :36].sum() / error.numel()


@pytest.mark.parametrize(("lengths", "strategy"), [([40], "sliced"), ([36, 37], "auto")])
def test_a_position_beyond_the_sixteenth_window_is_refused(lengths, strategy):
    data = [{key: series(3, length=length)[0][key] for key in "xy"} for length in lengths]
    with pytest.raises(SlicingError, match="the loss depends on where in the sequence"):
        fit(Recurrent(lambda m, b: early_steps(errors(m, b))), data, TruncatedBPTT(2), strategy=strategy)


def test_a_log_that_depends_on_a_late_position_is_not_evaluated_in_windows():
    def validate(*callbacks):
        module = Recurrent(lambda m, b: m.log("early", early_steps(errors(m, b)), batch_size=1))
        return make_trainer(*callbacks).validate(module, serve(series(3, length=40)), verbose=False)

    with pytest.warns(UserWarning, match=r"runs on whole sequences.*the log `early`"):
        torch.testing.assert_close(validate(TruncatedBPTT(2)), validate())


def test_a_term_across_time_whose_weight_was_zero_is_refused():
    def step(m, b):
        error = errors(m, b)
        return error.mean() + 0.1 * m.global_step * error.cumsum(1).mean()

    with pytest.raises(SlicingError, match="Windows would change"):
        fit(Recurrent(step), series(5, 5), TruncatedBPTT(STEPS))


class Reseed(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        random.seed(batch_idx), np.random.seed(batch_idx), torch.manual_seed(batch_idx)


MIXUP = {
    "torch": lambda n: (torch.rand(()).item(), torch.randperm(n)),
    "numpy": lambda n: (np.random.beta(0.8, 0.8), np.random.permutation(n)),
    "python": lambda n: (random.random(), random.sample(range(n), n)),
}


def mixing(generator, start=0, then=every):
    """Before it starts, it does the same with a share that is not drawn."""

    def step(m, b):
        share, order = MIXUP[generator](len(b["x"])) if m.trainer.fit_loop.batch_idx >= start else (0.9, None)
        order = torch.as_tensor(list(range(len(b["x"]))) if order is None else order)
        return then(m, {key: share * b[key] + (1 - share) * b[key][order] for key in "xy"})

    return step


@pytest.mark.parametrize(("generator", "start"), [("torch", 0), ("torch", 1), ("numpy", 1), ("python", 0)])
def test_mixup_is_the_same_in_every_window(generator, start):
    data, step = series(*[5] * (start + 2)), mixing(generator, start)
    got = fit(Recurrent(step), data, Reseed(), TruncatedBPTT(STEPS, gradient="full"), route="windows")
    assert distance(got.moved, fit(Recurrent(step), data, Reseed()).moved) < ROUNDING


def test_mixup_is_the_same_for_each_update_of_a_batch():
    data, mixed = series(5, 5), []
    for index, b in enumerate(data):
        np.random.seed(index)
        share, order = MIXUP["numpy"](5)
        mixed.append({key: share * b[key] + (1 - share) * b[key][order] for key in "xy"})
    got = fit(Recurrent(mixing("numpy")), data, Reseed(), TruncatedBPTT(STEPS, update="window"), route="windows")
    assert distance(got.moved, written_out(mixed, each_updates=True)) < ROUNDING


@pytest.mark.parametrize(
    ("generator", "start", "then"),
    [
        ("torch", 1, lambda m, b: F.mse_loss(m.head(F.dropout(m.run(b["x"]))), b["y"])),
        ("python", 0, lambda m, b: every(m, b) + 0 * sum(random.random() for _ in range(b["x"].shape[1]))),
    ],
)
def test_mixup_is_refused_if_its_generator_also_draws_for_each_step(generator, start, then):
    with pytest.raises(SlicingError, match="Windows would change"):
        fit(Recurrent(mixing(generator, start, then)), series(5, 5), TruncatedBPTT(STEPS))


def test_a_mask_for_each_sequence_is_the_same_in_its_windows_and_another_in_each_slice():
    masks = []

    def step(m, b):
        mask = torch.rand_like(b["x"][:, :1])
        masks.extend([] if in_trial() else [mask])
        return every(m, {**b, "x": b["x"] * mask})

    fit(Recurrent(step), series(6), TruncatedBPTT(STEPS), MicroBatch(3), route="windows")
    first, second = torch.stack(masks[-8:]).split(4)
    assert (first == first[0]).all()
    assert (second == second[0]).all()
    assert (first != second).all()


@pytest.mark.parametrize("last", [False, True])
def test_a_draw_for_the_first_or_the_last_window_alone_may_stand_beside_dropout(last):
    def step(m, b):
        start = torch.randn(2, 1, len(b["x"]), 6, dtype=torch.float64, device=m.device)
        out = m.rnn(F.dropout(b["x"]), tuple(start))[0]
        return F.mse_loss(m.head(F.dropout(out[:, -1])), b["end"]) if last else F.mse_loss(m.head(out), b["y"])

    fit(Recurrent(step), series(5), TruncatedBPTT(STEPS), route="windows")


def flattening(m, b):
    m.rnn.flatten_parameters()
    if m.device.type == "cpu":  # what that does under cuDNN
        weights = list(m.rnn.parameters())
        with torch.no_grad():
            flat = torch.cat([(weight + 0).flatten() for weight in weights])
        vector_to_parameters(flat, weights)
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
    with pytest.raises(SlicingError, match=r"slices and windows.*compares"):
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
        m.hidden = tuple(b["x"].new_zeros(1, len(b["x"]), 6) for _ in range(2))
        out, m.hidden = m.rnn(b["x"], m.hidden)
        return F.mse_loss(m.head(out), b["y"])

    fit_both(
        lambda: Recurrent(step), series(), TruncatedBPTT(STEPS, gradient="full"), MicroBatch(size=3), route="windows"
    )


@pytest.mark.parametrize("steps", [2, 6])
def test_a_packing_tagger_with_ignored_labels_whose_first_batch_has_no_padding(steps):
    def step(m, b):
        out, _ = pad_packed_sequence(m.rnn(pack(b[0], b[2]))[0], batch_first=True)
        return F.cross_entropy(m.head(out).transpose(1, 2), b[1])

    data = series(5, 5, 5)
    for b in data[:2]:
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
