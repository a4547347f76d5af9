"""Steps that change state or couple samples, with submodules of every temper."""

import contextvars
import copy
from collections import deque

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

from slicewise import MicroBatch, SlicingError
from tests.support import (
    ACCELERATOR,
    ROUNDING,
    Gate,
    Net,
    Witness,
    assert_route,
    classify,
    distance,
    fit,
    fit_both,
    out_of_memory,
    points,
    saves_nothing,
    sequences,
    witness,
)

RUNS_WHOLE = pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")


def spread(out):
    return F.cross_entropy(out @ out.flip(1).T, torch.arange(len(out), device=out.device))


def coupled(m, batch):
    return spread(m.body(batch[0]))


def seeded(make):
    def build():
        torch.manual_seed(1)
        return make()

    return build


class Average:
    value = 1.0


def counter(m, batch):
    m.calls += 1
    return classify(m, batch) / m.calls


def in_an_object(m, batch):
    loss = classify(m, batch)
    m.average.value = 0.5 * m.average.value + 0.5 * loss.item()
    return loss / m.average.value


def centre(m, batch):
    out = m.body(batch[0])
    loss = (out - m.centre.clone()).pow(2).mean()
    m.centre.data.mul_(0.5).add_(out.detach().mean(0))
    return loss


def bank(m, batch):
    out = m.body(batch[0])
    loss = (out @ torch.cat([out.new_ones(1, 6), *m.bank]).T).logsumexp(1).mean()
    m.bank.append(out.detach())
    return loss


def large_teacher(m, batch):
    m.teacher.data.mul_(0.5).add_(m.body[1].bias.detach()[0])
    return classify(m, batch) * m.teacher[-1]


STATEFUL = {
    "counter": lambda: Net(counter, calls=0),
    "plain object": lambda: Net(in_an_object, average=Average()),
    "edit through data": lambda: Net(centre, centre=torch.zeros(6, device=ACCELERATOR).double()),
    "deque": lambda: Net(bank, bank=deque(maxlen=2)),
    "list": lambda: Net(bank, bank=[]),
    "large frozen tensor": lambda: Net(large_teacher, teacher=nn.Parameter(torch.ones(50_000), requires_grad=False)),
    "spectral norm": lambda: Net(classify, nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12))),
    "spectral norm by hooks": lambda: Net(classify, nn.utils.spectral_norm(nn.Linear(12, 12))),
}


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize(
    ("phase", "recompute"), [(None, "auto"), (None, True), ("forward", True), ("backward", "auto")]
)
def test_state_changes_once_a_batch(name, phase, recompute):
    build = seeded(STATEFUL[name])
    module = build()
    module.body.insert(3, Gate(5 if phase else None, phase))
    got = fit(module, points(), MicroBatch("auto" if phase else 5, recompute=recompute))
    assert_route(got, "recompute" if recompute is True or name == "edit through data" else "slices")
    assert distance(got.moved, fit(build(), points()).moved) < ROUNDING
    assert max(got.sizes) <= 5


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_is_derived_in_each_call_is_no_change_of_state():
    build = seeded(lambda: Net(classify, nn.utils.weight_norm(nn.Linear(12, 12))))
    fit_both(build, points(), MicroBatch(size=5), route="slices")


def test_a_graph_left_for_a_later_hook():
    class Later(Net):
        def on_before_backward(self, loss):
            self.extra.backward(retain_graph=True)

    def step(m, batch):
        out = m.body(batch[0])
        m.extra = out.pow(2).mean()
        return F.cross_entropy(out, batch[1])

    for size, route in ((5, "recompute"), ("auto", "whole")):
        fit_both(lambda: Later(step), points(), MicroBatch(size), route=route)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Gated(nn.Module):
    """Mixes samples, but its gate starts closed, so only the gradient shows it."""

    def __init__(self):
        super().__init__()
        self.open = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.open * x.mean(0)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("usage", torch.ones(12))

    def forward(self, x):
        self.usage.lerp_(x.detach().abs().mean(0), 0.5)
        return x * self.usage.clone()


class Penalised(nn.Linear):
    def forward(self, x):
        self.penalty = x.pow(2).mean()
        return super().forward(x)


class Checkpointed(nn.Linear):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


MIDDLES = {
    "mixes samples": Centre,
    "mixes behind a closed gate": Gated,
    "updates from its input": Codebook,
    "keeps a term of the loss": lambda: Penalised(12, 12),
    "checkpoint": lambda: Checkpointed(12, 12),
    "reentrant checkpoint": lambda: Reentrant(12, 12),
    "in place": lambda: nn.Sequential(nn.Linear(12, 12), nn.ReLU(inplace=True)),
    "lazy": lambda: nn.LazyLinear(12, dtype=torch.float64),
}


@pytest.mark.parametrize("name", MIDDLES)
@pytest.mark.parametrize("loss", [classify, coupled])
def test_any_submodule_gives_the_whole_gradient(name, loss):
    def step(m, batch):
        return loss(m, batch) + getattr(m.body[3], "penalty", 0)

    accumulates = loss is classify and name in ("checkpoint", "reentrant checkpoint", "in place", "lazy")
    fit_both(
        seeded(lambda: Net(step, MIDDLES[name]())),
        points(),
        MicroBatch(size=5),
        route="slices" if accumulates else "recompute",
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_that_checkpoints_its_submodules(reentrant):
    def step(m, batch):
        x = batch[0].clone().requires_grad_()
        return spread(checkpoint(lambda rows: m.body(rows).sin(), x, use_reentrant=reentrant))

    got = fit(Net(step, gate=Gate(6)), points(), MicroBatch(), route="recompute")
    assert distance(got.moved, fit(Net(step), points()).moved) < ROUNDING


def test_a_checkpointed_run_of_layers_is_not_taken_for_a_hook_that_keeps_a_slice(monkeypatch):
    def build():
        torch.manual_seed(1)
        return Net(coupled, nn.Sequential(nn.Linear(12, 12), nn.Tanh()), nn.SyncBatchNorm(12))

    monkeypatch.setattr("slicewise.replay.manager.all_blocks", lambda _: (("body.3", "body.4"),))
    got, _ = fit_both(build, points(), MicroBatch(size=5, checkpoint_activations=True), route="recompute")
    assert got.reports[-1].submodules == ("body.1", "body.3")


def test_a_copy_that_is_being_offloaded_is_not_taken_for_a_hook_that_keeps_a_slice(tmp_path):
    def build():
        return Net(lambda m, b: spread(m.wide(b[0])), wide=nn.Sequential(Witness(4, 64), nn.Tanh(), nn.Linear(64, 4)))

    callback = MicroBatch(size=5, offload_activations=True, offload_dir=tmp_path)
    got, _ = fit_both(seeded(build), points(), callback, route="recompute")
    assert got.reports[-1].submodules == ("wide",)


def test_features_that_a_hook_collects():
    def build():
        features = []

        def step(m, batch):
            features.clear()
            return coupled(m, batch) + features[0].std(0).mean()

        module = Net(step)
        module.body[1].register_forward_hook(lambda layer, inputs, output: features.append(output))
        return module

    fit_both(build, points(), MicroBatch(size=5), route="recompute")


@pytest.mark.parametrize(("kept", "wanted"), [("closure", 0), ("context", 0), ("context", 5)])
def test_a_hook_that_picks_one_hidden_state_by_its_position(kept, wanted):
    context, states = contextvars.ContextVar("states"), []

    def collect(layer, inputs, output):
        states.append(output if len(states) == wanted else None)

    def step(m, batch):
        states.clear()
        token = context.set({"states": states} if kept == "context" else None)
        try:
            return coupled(m, batch) + states[wanted].std(0).mean()
        finally:
            context.reset(token)

    def build():
        torch.manual_seed(0)
        module = Net(step, *(nn.Sequential(nn.Sequential(nn.Linear(12, 12), nn.Tanh())) for _ in range(6)))
        for stage in module.body[3:-1]:
            stage[0].register_forward_hook(collect)
        return module

    fit_both(build, points(), MicroBatch(size=5), route="recompute")


def test_a_named_submodule_that_mixes_samples_is_refused():
    with pytest.raises(SlicingError, match=r"`body`.*`sub` at .*test_recompute.py:\d+ applies a statistic"):
        fit(Net(classify, Centre()), points(), MicroBatch(size=5, recompute="body"))
    with pytest.raises(SlicingError, match=r"`trunk`.*`body`"):
        fit(Net(), points(), MicroBatch(size=5, recompute="trunk"))


@pytest.mark.parametrize("length", [7, 19])
def test_sequence_first_layers(length):
    def step(m, batch):
        return spread(m.body(m.encoder(m.rnn(batch[0].transpose(0, 1))[0]).mean(0)))

    def build():
        return Net(step, rnn=nn.LSTM(4, 4), encoder=nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))

    fit_both(seeded(build), sequences(length=length), MicroBatch(size=5), route="recompute")


def test_views_in_one_call_or_several_with_a_change_of_mode_between():
    class Shifted(nn.Module):
        def forward(self, x):
            return x + self.training

    def step(m, batch):
        first, second = m.body(torch.cat([batch[0], -batch[0]])).chunk(2)
        m.body.eval()
        third = m.body(input=batch[0] * 2)
        m.body.train()
        return spread(first + second * third)

    got, _ = fit_both(lambda: Net(step, Shifted(), nn.Tanh()), points(), MicroBatch(size=5), route="recompute", rows=5)
    assert got.reports[-1].submodules == ("body",)


def test_a_weight_that_was_computed_before_the_call():
    def step(m, batch):
        with nn.utils.parametrize.cached():
            return coupled(m, batch) + spread(m.body(-batch[0]))

    build = seeded(lambda: Net(step, nn.utils.parametrizations.weight_norm(nn.Linear(12, 12))))
    fit_both(build, points(), MicroBatch(size=5), route="recompute")


def test_hugging_face_models_with_keywords_and_output_objects():
    class Dual(Net):
        def training_step(self, batch, batch_idx):
            ids, mask = batch[1].clamp(min=0), (batch[1] >= 0).long()
            pooled = self.bert(input_ids=ids, attention_mask=mask).pooler_output
            generated = self.gpt(input_ids=ids, attention_mask=mask, labels=batch[1])
            return spread(pooled) + generated.logits[:, 0].std(0).mean()

    def build():
        small = {"vocab_size": 6, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        bert = BertModel(BertConfig(**small, intermediate_size=8)).eval()
        return Dual(bert=bert, gpt=GPT2LMHeadModel(GPT2Config(**small, bos_token_id=0, eos_token_id=0)).eval())

    def note(layer, args):
        if not saves_nothing():
            seen.append(len(args[0]))

    seen, want, module = [], fit(seeded(build)(), sequences(9, 9)), seeded(build)()
    module.bert.embeddings.word_embeddings.register_forward_pre_hook(note)
    assert distance(fit(module, sequences(9, 9), MicroBatch(size=4)).moved, want.moved) < 1e-6
    assert max(seen) <= 4


def test_dropout_is_replayed_with_the_same_mask():
    def by_hand(m, batch):
        return spread(torch.cat([m.body(part) for part in batch[0].split(5)]))

    got = fit(Net(coupled, nn.Dropout(0.5)), points(20, 20), MicroBatch(size=5), route="recompute")
    assert distance(got.moved, fit(Net(by_hand, nn.Dropout(0.5)), points(20, 20)).moved) < ROUNDING


def test_a_replay_runs_under_the_same_autocast():
    runs = [
        fit(Net(coupled, dtype=torch.float32), points(dtype=torch.float32), *callbacks, precision="bf16-mixed")
        for callbacks in ([MicroBatch(size=5)], [])
    ]
    assert distance(runs[0].moved, runs[1].moved) < 0.03
    assert_route(runs[0], "recompute")


class Adversarial(L.LightningModule):
    def __init__(self, gate=None, penalty=False):
        super().__init__()
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()
        self.critic = nn.Sequential(Witness(4, 8), gate or Gate(), nn.Tanh(), nn.Linear(8, 1)).double()
        self.average = copy.deepcopy(self.generator).requires_grad_(False)
        self.automatic_optimization, self.penalty = False, penalty

    def training_step(self, batch):
        real, (first, second) = batch[0], self.optimizers()
        self.toggle_optimizer(first)
        first.zero_grad()
        self.manual_backward(self.generator(real).pow(2).mean())
        first.step()
        self.lr_schedulers().step()
        self.untoggle_optimizer(first)
        fake = self.generator(torch.randn_like(real)).detach().requires_grad_()
        loss = self.critic(fake).mean() - self.critic(real).mean()
        if self.penalty:
            (slope,) = torch.autograd.grad(self.critic(fake).sum(), fake, create_graph=True)
            loss = loss + (slope.norm(dim=1) - 1).pow(2).mean()
        self.manual_backward(loss)
        self.log("loss", loss)
        if self.global_step % 3 == 1:  # the critic accumulates over two batches
            second.step(), second.zero_grad()
        for slow, fast in zip(self.average.parameters(), self.generator.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), lr=0.05) for part in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("phase", [None, "forward", "backward"])
def test_manual_optimization_with_two_updates_in_a_step(phase, penalty):
    want = fit(Adversarial(penalty=penalty), points())
    got = fit(
        Adversarial(Gate(phase and 5, phase), penalty), points(), MicroBatch("auto" if phase else 5), route="recompute"
    )
    assert distance(got.moved, want.moved) < 1e-7
    assert got.module.global_step == want.module.global_step
    torch.testing.assert_close(got.logs, want.logs)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_shortage_after_an_update_is_made_good_without_running_the_step_again(phase):
    class Squeeze(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.critic[1].allow(3 if batch_idx >= 2 else None)

    got = fit(Adversarial(Gate(phase=phase)), points(), MicroBatch(size=8), Squeeze(), route="recompute")
    assert distance(got.moved, fit(Adversarial(), points()).moved) < 1e-7


def test_a_whole_batch_that_fails_after_an_update_is_never_run_again():
    class Squeeze(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            module.critic[1].allow(3 if batch_idx else None)

    with pytest.raises(SlicingError, match="updated its weights"):
        fit(Adversarial(Gate(phase="backward")), points(), MicroBatch(), Squeeze())


class WithLoss(Witness):
    def forward(self, x, y):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, y), "logits": logits}


@pytest.mark.parametrize(("recompute", "route", "rows"), [("auto", "slices", 3), (True, "recompute", 19)])
@RUNS_WHOLE
def test_a_submodule_whose_own_loss_is_nan_on_most_rows(recompute, route, rows):
    data = points(19, 19)
    for _, y in data:
        y[:7] = y[9:] = -100
    build = seeded(lambda: Net(lambda m, batch: m.model(*batch)["loss"], model=WithLoss(4, 6)))
    fit_both(build, data, MicroBatch(size=3, recompute=recompute), route=route, rows=rows)


@RUNS_WHOLE
def test_a_submodule_that_branches_on_a_rare_sample():
    class Branching(Witness):
        def forward(self, x):
            return super().forward(x).sin() if (x == 9).any() else super().forward(x)

    data = points(40, 40)
    for x, _ in data:
        x[17, 0] = 9
    build = seeded(lambda: Net(lambda m, batch: spread(m.model(batch[0])), model=Branching(4, 6)))
    fit_both(build, data, MicroBatch(size=2, recompute=True), route="recompute", rows=40)


@pytest.mark.parametrize(("recompute", "route"), [("auto", "slices"), (True, "recompute")])
def test_a_submodule_that_pools_over_the_padding_of_a_sorted_batch(recompute, route):
    class Pooling(Witness):
        def forward(self, x, lengths):
            return super().forward(x[:, : int(lengths.max())]).mean(1)

    data = [(x, torch.tensor([7] * 12 + [3] * 7)) for x, _ in sequences(19, 19)]
    fit_both(
        seeded(lambda: Net(lambda m, b: m.model(*b).pow(2).mean(), model=Pooling(4, 6))),
        data,
        MicroBatch(size=5, recompute=recompute),
        route=route,
    )


def test_slices_of_a_time_major_input_are_contiguous():
    class Viewing(nn.GRU):
        def forward(self, x):
            out = super().forward(x.view(-1).view_as(x))[0]
            return witness(self.gate(out[-1]))

    def build():
        layer = Viewing(4, 6)
        layer.gate = Gate()
        return Net(lambda m, b: spread(m.model(b[0].transpose(0, 1).contiguous())), model=layer)

    got, _ = fit_both(seeded(build), sequences(19, 19), MicroBatch(size=5), route="recompute")
    assert max(got.module.model.gate.seen()[-6:]) == 5


@RUNS_WHOLE
def test_a_rare_branch_that_only_rearranges_is_not_taken_slice_by_slice():
    class Rearranging(Witness):
        def forward(self, x):
            out = super().forward(x)
            return torch.cat(out.chunk(2, 1)[::-1], 1) if x.max() > 20 else out

    data = points(200, 200)
    data[1][0][101, 0] = 21
    fit_both(
        seeded(lambda: Net(lambda m, b: m.model(b[0]).std(0) @ m.body[-1].bias, model=Rearranging(4, 6))),
        data,
        MicroBatch(size=50),
        route="recompute",
        rows=200,
    )


def test_a_replay_finds_the_recurrent_weights_of_its_forward_pass():
    def step(m, batch):
        loss = spread(m.rnn(batch[0])[0][:, -1])
        m.rnn.weight_hh_l0.data = m.rnn.weight_hh_l0.data * 0.5
        return loss

    class Noting(nn.GRU):
        def forward(self, x):
            return super().forward(witness(x))

    def build():  # cuDNN's backward would read the new weights
        return Net(step, rnn=Noting(4, 6, batch_first=True))

    fit_both(seeded(build), sequences(), MicroBatch(size=5), accelerator="cpu", route="recompute")


def stepping(m, batch):
    m.lr_schedulers().step()
    return classify(m, batch)


def warming_up(m, batch):
    m.optimizers().param_groups[0]["lr"] = m.rate = 0.01 * (1 + m.global_step)
    return classify(m, batch)


def drawing(m, batch):
    return classify(m, batch) * next(m.numbers)


@pytest.mark.parametrize("step", [stepping, warming_up, drawing])
@pytest.mark.parametrize(("recompute", "route"), [("auto", "slices"), (True, "recompute")])
def test_schedulers_learning_rates_and_iterators_are_state_too(step, recompute, route):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]

    got, _ = fit_both(
        lambda: Scheduled(step, numbers=iter(range(1, 5))),
        points(),
        MicroBatch(size=5, recompute=recompute),
        route=route,
    )
    assert type(got.module.numbers) is type(iter(range(1)))


def test_a_batch_is_refused_rather_than_cut_into_thousands_of_slices():
    class Narrow(nn.Module):
        def forward(self, x):
            return x if x.shape[:-1].numel() <= 2 else out_of_memory()

    def step(m, batch):
        return m.body(batch[0]).square().mean()

    with pytest.raises(SlicingError, match="does not fit"):
        fit(Net(step, Narrow()), sequences(32, length=64), MicroBatch())
