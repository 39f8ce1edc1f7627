"""Train a tiny Llama on packed text with Transformers' Trainer.

    python examples/with_trainer.py FOLDER        # or: torchrun --nproc-per-node 2 ...

Stop it and run it again, and it goes on from the last checkpoint in FOLDER.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import packhorse as ph
from packhorse.integrations.transformers import Trainer


def main(folder):
    docs = ph.read(Path(json.__file__).parent / "tool.py", rows="line").tokenize("bytes")
    parts = docs.split({"train": 0.8, "val": 0.2})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=docs.vocab_size, num_attention_heads=2, **sizes)
    )
    arguments = TrainingArguments(
        folder,
        num_train_epochs=5,
        learning_rate=2e-2,
        gradient_accumulation_steps=2,
        save_steps=10,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=parts["train"].shuffle(seed=0).pack(128).batch(2),
        eval_dataset=parts["val"].pack(128).batch(2),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    print(f"The held-out loss went from {before:.3f} to {trainer.evaluate()['eval_loss']:.3f}.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
