"""Fine-tunes a pretrained Hugging Face model, causal or masked, on docstrings of Python's standard library."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

from examples.stdlib import docstrings


class Docstrings(LightningDataModule):
    """Batches padded to their longest text. With `masked`, 15% of the tokens are scored; otherwise all of them."""

    def __init__(self, tokenizer: str, masked: bool = False, batch_size: int = 32, length: int = 128, texts: int = 512):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.collate = DataCollatorForLanguageModeling(self.tokenizer, mlm=masked)
        self.batch_size = batch_size
        self.samples = [
            self.tokenizer(text, truncation=True, max_length=length, return_token_type_ids=False)
            for text in docstrings(texts)
        ]
        self.val_batch = self.collate(self.samples[:batch_size])  # masked once, so that scores can be compared

    def train_dataloader(self):
        return DataLoader(self.samples[self.batch_size :], self.batch_size, shuffle=True, collate_fn=self.collate)

    def val_dataloader(self):
        return DataLoader([self.val_batch], batch_size=None)


class LanguageModel(LightningModule):
    """`name` is a model's name on the Hugging Face Hub, or a folder."""

    def __init__(self, name: str, masked: bool = False, lr: float = 5e-5):
        super().__init__()
        self.model = (AutoModelForMaskedLM if masked else AutoModelForCausalLM).from_pretrained(name).train()
        self.model.config.use_cache = False  # keys and values are kept only for generating
        self.lr = lr

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, prog_bar=True, batch_size=len(batch["input_ids"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
