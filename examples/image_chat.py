"""Fine-tune a tiny SmolVLM on conversations about images, packed under two budgets.

    python examples/image_chat.py [FOLDER]

FOLDER has one folder of photos for each class, and each conversation asks what one or two of them
show. With no FOLDER it makes up pictures of colours. It has SmolVLM's processor, set to small images,
and random weights. The loss falls by a third or more.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image
from tqdm import tqdm

import packhorse as ph

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def made_up(folder):
    for colour in ("red", "green", "blue"):
        (folder / colour).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (40 + number, 40), colour).save(folder / colour / f"{number}.png")
    return folder


def write_conversations(folder, path):
    photos, rng = sorted(Path(folder).resolve().glob("*/*.*")), random.Random(0)
    with open(path, "w") as file:
        for photo in photos:
            shown = [photo, rng.choice(photos)][: rng.randint(1, 2)]
            messages = [
                {"role": "user", "content": "<image>" * len(shown) + "What is shown?"},
                {"role": "assistant", "content": " and ".join(each.parent.name for each in shown)},
            ]
            print(json.dumps({"messages": messages, "images": list(map(str, shown))}), file=file)
    return path


def main(path, steps):
    processor = transformers.AutoProcessor.from_pretrained(MODEL, image_seq_len=4)
    processor.image_processor.do_image_splitting = False
    processor.image_processor.max_image_size = {"longest_edge": 32}
    processor.image_processor.size = {"longest_edge": 32}
    chats = ph.read(path).chat(processor)
    loader = ph.Loader(chats.shuffle(seed=0).pack(64, max_images=4).batch(1))

    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": chats.vocab_size, **sizes},
        vision_config={"image_size": 32, "patch_size": 8, **sizes},
        image_token_id=processor.image_token_id,
        pad_token_id=chats.pad_id,
        scale_factor=2,
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.03), []
    for batch in tqdm(loader.take(steps), total=steps):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(loader.stats())
    print(f"The loss went from {losses[0]:.2f} to {sum(losses[-3:]) / 3:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?")
    given = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        photos = given or made_up(Path(scratch) / "colours")
        main(write_conversations(photos, Path(scratch) / "chats.jsonl"), 200 if given else 12)
