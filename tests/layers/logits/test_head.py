import contextlib
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from slicewise.errors import Notices, SlicingError
from slicewise.layers.logits.chunks import Workspaces
from slicewise.layers.logits.deferred import DeferredLogits
from slicewise.layers.logits.head import DeferredHeads, has_wide_head

VOCAB = 301
EXACT = {"rtol": 1e-9, "atol": 1e-11}
IDS = torch.randint(VOCAB, (4, 7), generator=torch.Generator().manual_seed(0))


class Language(nn.Module):
    def __init__(self, head=nn.Linear):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.head = nn.Embedding(VOCAB, 8), nn.Linear(8, 8), head(8, VOCAB)
        self.head.weight = self.embed.weight
        self.double()

    def logits(self, ids):
        return self.head(self.mix(self.embed(ids)).tanh())

    def forward(self, ids):
        return score(self.logits(ids), ids)


def score(logits, ids):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), ids[:, 1:].flatten())


def outcome(model, step, context=None):
    model.zero_grad()
    with context or contextlib.nullcontext():
        loss = step()
    loss.backward()
    return loss.detach(), [p.grad for p in model.parameters()]


def check(model, step=None):
    step = step or (lambda: model(IDS))
    assert_close(outcome(model, step, DeferredHeads(model, None, Notices()).installed()), outcome(model, step), **EXACT)


def heads(module, names=None):
    return list(DeferredHeads(module, names, Notices()).layers)


class LoRA(nn.Module):
    """As PEFT wraps a layer."""

    def __init__(self, features, classes):
        super().__init__()
        self.base_layer = nn.Linear(features, classes).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(features, 2, bias=False), nn.Linear(2, classes, bias=False)

    def forward(self, hidden):
        result = self.base_layer(hidden)
        return (result + self.lora_B(self.lora_A(hidden)) * 0.5).to(result.dtype)


def test_the_heads_are_the_named_layers_or_all_the_wide_outputs():
    gated, attention, value = nn.Sequential(nn.Linear(8, 800), nn.Linear(400, 8)), nn.Linear(8, 24), nn.Linear(8, 1)
    model = nn.Sequential(Language(), Language(LoRA), nn.Linear(3, VOCAB + 9), gated, attention, value)
    assert heads(model) == heads(model, ()) == ["0.head", "1.head.base_layer", "1.head.lora_B", "2"]
    assert heads(model, ["0.mix", "1.head"]) == ["0.mix", "1.head.base_layer", "1.head.lora_B"]
    assert heads(gated) == ["0"]


def test_only_a_wide_output_makes_deferral_worth_trying():
    assert has_wide_head(nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 8), nn.Linear(8, 2000)))
    assert not has_wide_head(nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 10)))
    assert all(map(has_wide_head, [nn.Linear(32, 128), nn.Linear(512, 1000)]))
    assert not any(map(has_wide_head, [nn.Linear(8, 127), nn.Linear(33, 128), nn.GRU(2, 2), nn.LazyLinear(5)]))


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (Language(), ["haed"], "no submodule `haed`.*`head`"),
        (Language(), ["head", "embed"], "`embed` is a Embedding.*`head`"),
        (nn.GRU(2, 2), None, "no `nn.Linear`.*linear_cross_entropy"),
    ],
)
def test_a_missing_head_is_refused_with_the_cure(model, name, message):
    with pytest.raises(SlicingError, match=message):
        DeferredHeads(model, name, Notices())


def test_installing_is_reentrant_and_leaves_nothing_behind():
    model = Language()
    head, before = DeferredHeads(model, None, Notices()), dict(vars(model.head))
    with contextlib.suppress(KeyError), head.installed():
        with head.installed():
            assert isinstance(model.logits(IDS), DeferredLogits)
        assert isinstance(model.logits(IDS), DeferredLogits)
        raise KeyError
    assert vars(model.head).keys() == before.keys()
    assert type(pickle.loads(pickle.dumps(model)).logits(IDS)) is torch.Tensor


class Scaled(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden.sin()) * 0.5


def test_a_subclass_keeps_its_forward(said):
    check(Language(Scaled))
    assert not said


def test_a_lora_on_the_head(said):
    check(Language(LoRA))
    assert not said


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_inside_a_checkpoint_is_replayed_after_the_heads_are_restored(reentrant):
    model = Language()
    check(model, lambda: checkpoint(lambda h: score(model.head(h), IDS), model.embed(IDS), use_reentrant=reentrant))


def test_a_parametrized_weight(said):
    model = Language()
    nn.utils.parametrizations.weight_norm(model.head)
    check(model)
    assert not said


def test_a_head_called_twice(said):
    model = Language()
    check(model, lambda: model(IDS) * model(IDS.flip(0, 1)))
    assert not said


def test_hooks_on_the_head_apply():
    model = Language()
    model.head.register_forward_pre_hook(lambda module, args: 2 * args[0])
    model.head.register_forward_hook(lambda module, args, output: output + module.bias.flip(0))
    check(model)
    model.head.register_full_backward_hook(lambda module, into, out: (3 * into[0],))
    check(model)


@pytest.mark.parametrize("activation", [nn.GELU(), nn.ReLU(inplace=True)])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_hidden_layer_taken_for_the_head_is_right_and_reported_once(activation, reentrant, said):
    model = nn.Sequential(nn.Linear(4, 50), activation, nn.Linear(50, 3)).double()
    x = torch.randn(2, 5, 4, dtype=torch.float64, requires_grad=True)
    forward = model if reentrant is None else lambda x: checkpoint(model, x, use_reentrant=reentrant)
    check(model, lambda: forward(x).square().sum() + forward(x).sum())
    assert len(said) == 1
    assert "`addmm` needs the real output of `0`" in said[0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_logits_keep_their_values_through_an_optimizer_step(inside, fused):
    model = Language()
    want, optimizer = model.logits(IDS).detach(), torch.optim.SGD(model.parameters(), lr=1.0, fused=fused)
    with DeferredHeads(model, None, Notices()).installed():
        logits = model.logits(IDS)
        score(logits, IDS).backward()
        if inside:
            optimizer.step()
    optimizer.step()
    assert_close(logits.argmax(-1), want.argmax(-1))
    assert_close(score(logits.detach(), IDS), score(want, IDS), **EXACT)
    assert_close(logits.materialize(), want, **EXACT)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model(fullgraph, said):
    torch.compiler.reset()
    model = Language()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    compiled(IDS)
    check(model, lambda: compiled(IDS))
    assert len(said) == fullgraph
    with DeferredHeads(model, None, Notices()).installed():
        logits = torch.compile(model.logits, backend="eager", fullgraph=fullgraph)(IDS)
    assert isinstance(logits, DeferredLogits) != fullgraph


def test_a_compiled_function_of_the_logits():
    model = Language()
    loss = torch.compile(lambda z: score(z, IDS) + z.logsumexp(-1).mean(), backend="aot_eager")
    check(model, lambda: loss(model.logits(IDS)))


def hugging_face(name):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": VOCAB}
    torch.manual_seed(0)
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=16))
    if name == "gemma2":
        return hf.Gemma2ForCausalLM(hf.Gemma2Config(**sizes, intermediate_size=16, num_key_value_heads=2, head_dim=4))
    if name == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=16))
    config = hf.T5Config(
        vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DeferredLogits in types:
            return NotImplemented  # so that what they do is seen too
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and not out.is_meta:
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "gemma2", "t5"])
def test_hugging_face_models_never_build_their_logits(name, said):
    model = hugging_face(name).double().eval()
    ids = torch.randint(VOCAB, (256, 8))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
    head = DeferredHeads(model, None, Notices())
    with Largest() as largest:
        got = outcome(model, lambda: model(input_ids=ids, labels=labels).loss, head.installed())
    with torch.inference_mode(), head.installed():
        evaluated = model(input_ids=ids, labels=labels)
        predictions = evaluated.logits.argmax(-1)
    want = model(input_ids=ids, labels=labels)

    # The causal models cast their logits to float32.
    tolerance = EXACT if want.loss.dtype == torch.float64 else {"rtol": 1e-5, "atol": 1e-7}
    assert_close(got, outcome(model, lambda: want.loss), **tolerance)
    assert_close((evaluated.loss, predictions), (want.loss, want.logits.argmax(-1)), **tolerance)
    assert largest.elements <= ids.numel() * VOCAB / 4
    assert not said


def distil(student, teacher, ids):
    with torch.no_grad():
        target = (teacher.logits(ids) / 2).softmax(-1)
    return F.kl_div((student.logits(ids) / 2).log_softmax(-1), target, reduction="batchmean")


def prefer(policy, reference, ids):
    def log_probability(model):
        return model.logits(ids)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))

    with torch.no_grad():
        baseline = log_probability(reference)
    chosen, rejected = (log_probability(policy) - baseline).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def cap(model, _, ids):
    return score(torch.tanh(model.logits(ids) / 5) * 5, ids)


def plain(model, _, ids):
    return score(model.logits(ids), ids)


def pair():
    models = nn.ModuleList([Language(), Language().requires_grad_(False)])
    models[1].mix.weight.mul_(2)
    return models


@pytest.mark.parametrize("loss", [distil, prefer, cap, plain])
def test_the_chunk_follows_the_room_and_not_the_tokens(loss):
    models, largest = pair(), {}
    deferred = DeferredHeads(models, None, Notices())
    for sequences, room in [(16, 2**22), (64, 2**22), (16, 2**21)]:
        step = partial(loss, *models, torch.randint(VOCAB, (sequences, 33)))
        with Largest() as seen:
            got = outcome(models, step, deferred.installed(room))
        assert_close(got, outcome(models, step), **EXACT)
        largest[sequences, room] = seen.elements * 8
    assert all(size <= room / 4 for (_, room), size in largest.items())
    assert largest[16, 2**21] < largest[16, 2**22]


def test_a_drift_of_the_room_leaves_the_chunk_as_it_is():
    workspaces = Workspaces()
    first = workspaces.within(1e9)
    assert {workspaces.within(room) for room in (0.9e9, 1.1e9)} == {first}
    assert workspaces.within(0.7e9) < first == workspaces.within(1e9) == workspaces.within(0.9e9)
    assert workspaces.within(None) is workspaces.within(float("inf")) is None


@pytest.mark.parametrize("loss", [distil, prefer, cap, plain])
def test_autocast_is_as_accurate_as_stock(loss):
    models, ids = pair(), torch.randint(VOCAB, (16, 40), generator=torch.Generator().manual_seed(0))
    exact = outcome(models, lambda: loss(*models, ids))
    models.float()

    def errors(context):
        value, gradients = outcome(models, torch.autocast("cpu")(lambda: loss(*models, ids)), context)
        pairs = [(got, want) for got, want in zip(gradients, exact[1], strict=True) if want is not None]
        return value.dtype, abs(value - exact[0]), sum((got - want).norm() / want.norm() for got, want in pairs)

    ours, stock = errors(DeferredHeads(models, None, Notices()).installed(2**20)), errors(None)
    assert ours[0] == stock[0]
    assert ours[1] <= 1.2 * stock[1] + 1e-3 * exact[0]
    assert ours[2] <= 1.2 * stock[2]
