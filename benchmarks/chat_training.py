"""A tiny Llama on GSM8K's chats, as they are padded, bucketed or packed."""

import warnings
from functools import partial

import torch
import transformers

import packhorse as ph
from benchmarks.chats import MODEL, made_up, tiny_llama
from benchmarks.harness import Contender, race


def run(options):
    """The vocabulary is folded to 2,048, or the last layer would be nearly all of so small a model."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    path = options.gsm8k or made_up(options.folder / "sums.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats, model = ph.read(path).chat(tokenizer).shuffle(seed=0).take(128), tiny_llama(2048)
    optimizer = torch.optim.AdamW(model.parameters())

    def epoch(batches):
        learned = 0
        for batch in ph.Loader(batches, epoch=0):
            batch["input_ids"] %= 2048
            batch["labels"] = torch.where(batch["labels"] < 0, -100, batch["input_ids"])
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            learned += batch.step_targets
        return learned

    forms = {
        "Padded to 512": chats.batch(16, max_length=512, pad_to="max_length", overflow="drop"),
        "Padded to the longest": chats.batch(16),
        "Bucketed": chats.bucket(16),
        "Packed into 512": chats.pack(512, overflow="drop").batch(7),
    }
    contenders = [Contender(name, partial(epoch, batches)) for name, batches in forms.items()]
    race("Training a tiny Llama on 128 chats", "learned tokens", contenders, options.rounds)
