"""Train a tiny Llama on packed text with Lightning's Trainer.

    python examples/with_lightning.py FOLDER

Stop it and run it again, and it goes on from the last checkpoint in FOLDER.
"""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanMetric
from transformers import LlamaConfig, LlamaForCausalLM

import packhorse as ph
from packhorse.integrations.lightning import DataModule


class Model(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
        self.model = LlamaForCausalLM(
            LlamaConfig(vocab_size=vocab_size, num_attention_heads=2, **sizes)
        )
        self.held_out = MeanMetric()

    def training_step(self, batch):
        loss = self.model(**batch | {"num_items_in_batch": batch.step_targets}).loss
        # Lightning takes the mean over ranks and batches, and the sum is wanted.
        return loss * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def validation_step(self, batch):
        self.held_out.update(self.model(**batch).loss, weight=(batch["labels"] != -100).sum())
        self.log("val_loss", self.held_out, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-2)


def main(folder):
    docs = ph.read(Path(json.__file__).parent / "tool.py", rows="line").tokenize("bytes")
    parts = docs.split({"train": 0.8, "val": 0.2})
    data = DataModule(
        train=parts["train"].shuffle(seed=0).pack(128).batch(2),
        val=parts["val"].pack(128).batch(2),
    )
    torch.manual_seed(0)
    model, saving = Model(docs.vocab_size), ModelCheckpoint(folder, save_last=True)
    trainer = lightning.Trainer(
        max_epochs=5,
        accumulate_grad_batches=2,
        callbacks=[saving],
        inference_mode=False,
        logger=False,
    )
    before = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.fit(model, data, ckpt_path="last")
    after = trainer.validate(model, data, verbose=False)[0]["val_loss"]
    trainer.print(f"The held-out loss went from {before:.3f} to {after:.3f}.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
