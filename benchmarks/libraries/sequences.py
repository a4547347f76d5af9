"""Hugging Face's transformers, and pytorch-forecasting. Dropout is off, since slices would change its draws."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.libraries.base import Learner, Workload

GROUP = 4  # GRPO's completions for each prompt

_VOCABULARY, _WIDTH, _LENGTH, _PROMPT = 2048, 128, 96, 16
_IGNORED = -100


class FineTuner(Learner):
    def training_step(self, batch: Any) -> Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss


class Contrastive(FineTuner):
    def training_step(self, batch: Any) -> Tensor:
        return super().training_step({**batch, "return_loss": True})


class GRPO(Learner):
    def training_step(self, batch: Any) -> Tensor:
        rewards = batch["rewards"].view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        logits = self.model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        tokens, mask = batch["input_ids"][:, _PROMPT:], batch["attention_mask"][:, _PROMPT:]
        chosen = logits[:, _PROMPT - 1 : -1].log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)
        losses = -torch.exp(chosen - chosen.detach()) * advantages.view(-1, 1)
        self.log("reward", rewards.mean())
        return ((losses * mask).sum(1) / mask.sum(1)).mean()


class DPO(Learner):
    """The first half of a batch holds the chosen answers, and the second the rejected ones."""

    def __init__(self, model: nn.Module, reference: nn.Module) -> None:
        super().__init__(model)
        self.reference = reference.requires_grad_(False)

    def training_step(self, batch: Any) -> Tensor:
        chosen, rejected = (_likelihood(self.model, batch) - _likelihood(self.reference, batch)).chunk(2)
        return -nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def _likelihood(model: nn.Module, batch: Any) -> Tensor:
    scores = model(**batch, use_cache=False).logits[:, :-1].log_softmax(-1)
    return (scores.gather(-1, batch["input_ids"][:, 1:, None]).squeeze(-1) * batch["attention_mask"][:, 1:]).sum(1)


def llama(count: int) -> Workload:
    texts = _texts(count, _LENGTH)
    return FineTuner(_llama()), {**texts, "labels": _labels(texts)}


def grpo(count: int) -> Workload:
    return GRPO(_llama()), {**_texts(count, _LENGTH), "rewards": torch.randn(count)}


def dpo(count: int) -> Workload:
    return DPO(_llama(), _llama()), _texts(count, _LENGTH)


def llava(count: int) -> Workload:
    """Every other sample has two images, so the images are no column of the batch."""
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    patches, image = 16, _VOCABULARY - 1
    vision = CLIPVisionConfig(image_size=64, patch_size=16, **_layers(3))
    config = LlavaConfig(vision_config=vision, text_config=LlamaConfig(vocab_size=_VOCABULARY, **_layers(4)))
    config.image_token_index, config.image_seq_length = image, patches
    texts, images = _texts(count, _LENGTH, image), 1 + torch.arange(count) % 2
    shown = torch.arange(_LENGTH) < patches * images[:, None]
    batch = {
        "input_ids": texts["input_ids"].masked_fill(shown, image),
        "attention_mask": texts["attention_mask"],
        "labels": _labels(texts).masked_fill(shown, _IGNORED),
        "pixel_values": torch.randn(int(images.sum()), 3, 64, 64),
    }
    return FineTuner(LlavaForConditionalGeneration(config)), batch


def _llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, **_layers(4)))


def t5(count: int) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": _WIDTH, "d_kv": 32, "d_ff": 2 * _WIDTH, "num_layers": 3, "num_heads": 4}
    config = T5Config(vocab_size=_VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    batch = {**_texts(count, _LENGTH), "labels": _labels(_texts(count, _LENGTH // 2))}
    return FineTuner(T5ForConditionalGeneration(config)), batch


def wav2vec2(count: int) -> Workload:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    rates = "hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop", "mask_time_prob"
    config = Wav2Vec2Config(conv_dim=(32,) * 7, ctc_loss_reduction="mean", **dict.fromkeys(rates, 0.0), **_layers(4))
    labels = _labels(_texts(count, 12, config.vocab_size))
    return FineTuner(Wav2Vec2ForCTC(config)), {"input_values": torch.randn(count, 16000), "labels": labels}


def clip(count: int) -> Workload:
    from transformers import CLIPConfig, CLIPModel

    text = {"vocab_size": _VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, **_layers(3)}
    vision = {"image_size": 96, "patch_size": 16, **_layers(3)}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=64))
    return Contrastive(model), {**_texts(count, 24), "pixel_values": torch.randn(count, 3, 96, 96)}


def _layers(depth: int) -> dict[str, int]:
    return {
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "num_hidden_layers": depth,
        "num_attention_heads": 4,
    }


def _texts(count: int, length: int, vocabulary: int = _VOCABULARY) -> dict[str, Tensor]:
    """Random tokens, padded on the right."""
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (count, 1))
    return {"input_ids": torch.randint(1, vocabulary, (count, length)) * mask, "attention_mask": mask.long()}


def _labels(texts: dict[str, Tensor]) -> Tensor:
    return texts["input_ids"].masked_fill(texts["attention_mask"] == 0, _IGNORED)


def temporal_fusion_transformer(count: int) -> Workload:
    """The library's own LightningModule, on a batch from its own loader."""
    import pandas as pd
    from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

    shops, days = 8, 128
    frame = pd.DataFrame(
        {
            "shop": np.repeat(np.arange(shops), days).astype(str),
            "day": np.tile(np.arange(days), shops),
            "price": torch.rand(shops * days).numpy(),
            "sales": torch.randn(shops * days).numpy(),
        }
    )
    data = TimeSeriesDataSet(
        frame,
        time_idx="day",
        target="sales",
        group_ids=["shop"],
        min_encoder_length=24,
        max_encoder_length=48,
        max_prediction_length=12,
        static_categoricals=["shop"],
        time_varying_known_reals=["day", "price"],
        time_varying_unknown_reals=["sales"],
        add_relative_time_idx=True,
        add_target_scales=True,
    )
    options = {"learning_rate": 0.0, "optimizer": "adamw"}
    module = TemporalFusionTransformer.from_dataset(data, hidden_size=32, dropout=0.0, loss=QuantileLoss(), **options)
    return module, next(iter(data.to_dataloader(batch_size=count)))
