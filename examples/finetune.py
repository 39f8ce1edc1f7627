"""Fine-tune a tiny Llama on questions and answers, in packs, learning only the answers.

    python examples/finetune.py [FILE]

FILE is GSM8K's train.jsonl, or chats in any form that Packhorse knows. With no FILE it makes up sums.
It has the tokenizer and the template of SmolLM2, and random weights; for the real ones, use
`AutoModelForCausalLM.from_pretrained(MODEL)`. The held-out loss falls by a third or more.
"""

import argparse

import torch
import transformers
from tqdm import tqdm

import packhorse as ph

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def made_up():
    pairs = [(a, b) for a in range(10) for b in range(10)]
    questions = [f"What is {a} and {b}?" for a, b in pairs]
    return ph.from_dict({"question": questions, "answer": [f"It is {a + b}." for a, b in pairs]})


@torch.no_grad()
def held_out_loss(model, batches):
    losses = [(model(**batch).loss.item(), batch.step_targets) for batch in ph.Loader(batches)]
    return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)


def main(data, length, steps):
    chats = data.chat(MODEL)
    train = chats.skip(8).shuffle(seed=0).pack(length, overflow="drop").batch(1)
    val = chats.take(8).pack(length, overflow="drop").batch(1)

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=chats.vocab_size, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    before = held_out_loss(model, val)
    for batch in tqdm(ph.Loader(train).take(steps), total=steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"The held-out loss went from {before:.2f} to {held_out_loss(model, val):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("file", nargs="?")
    given = parser.parse_args().file
    main(ph.read(given), 512, 60) if given else main(made_up(), 64, 12)
