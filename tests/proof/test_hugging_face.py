"""Hugging Face's models run in slices with padding, and need no word from the user."""

import pytest
import torch
import transformers as hf

from slicewise import MicroBatch
from tests.proof.steps import COUNTED, ONE_CALL, SLICES
from tests.support import Net, distance, fit, witness

SMALL = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = {"num_local_experts": 4, "num_key_value_heads": 1, "experts_implementation": "eager"}
DRY = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "Llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), SLICES),
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, **DRY)), SLICES),
    "Mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, **EXPERTS)), SLICES),
    "Mixtral, balanced": (
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(**SMALL, **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.5)
        ),
        COUNTED,
    ),
}


def texts(*lengths):
    """A batch with samples of these lengths, padded to six tokens."""
    ids, mask = torch.randint(1, 20, (len(lengths), 6)), torch.arange(6) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def step(m, batch):
    witness(batch["input_ids"][..., None])
    return m.model(**batch).loss


def compare(make, batches, size):
    def build():
        torch.manual_seed(1)
        return Net(step, model=make())

    got, want = fit(build(), batches, MicroBatch(size)), fit(build(), batches)
    assert distance(got.moved, want.moved) < 1e-5  # the models compute some parts in float32
    return got


@pytest.mark.parametrize(
    ("name", "size"), [("Llama", 1), ("Llama", 3), ("BERT", 3), ("Mixtral", 3), ("Mixtral, balanced", 1)]
)
def test_with_padding_in_some_slices_and_in_none(name, size):
    make, route = MODELS[name]
    got = compare(make, [texts(6, 6, 6, 3, 5), texts(6, 6, 6, 6, 6), texts(2, 6, 6, 6, 6)], size)
    assert got.routes == [route] * 3, str(got.reports[0])
    assert all(call[0] <= size for calls in got.calls for call in calls)


@pytest.mark.filterwarnings("ignore:slicewise.*saves no memory")
def test_packed_sequences_keep_their_boundaries():
    batch = texts(6, 6, 6, 6)
    positions = torch.arange(6).repeat(4, 1)
    positions[3] %= 3
    del batch["attention_mask"]
    got = compare(
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, use_cache=False)), [{**batch, "position_ids": positions}], 2
    )
    assert got.routes[0] in (SLICES, ONE_CALL)
