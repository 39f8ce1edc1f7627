"""Take one step with a small detector of Transformers, on boxes in COCO's format.

    python examples/detection.py [ANNOTATIONS.json]

With no file it draws rectangles and ellipses.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from transformers import YolosConfig, YolosForObjectDetection

import packhorse as ph

SHAPES = {1: "ellipse", 2: "rectangle"}


def made_up(folder):
    rng, images, objects = random.Random(0), [], []
    for id in range(16):
        image = Image.new("RGB", (rng.randint(80, 120), 80), "white")
        for _ in range(id % 3):
            x, y, side, kind = (rng.randint(*ends) for ends in ((0, 40), (0, 40), (16, 39), (1, 2)))
            getattr(ImageDraw.Draw(image), SHAPES[kind])([x, y, x + side, y + side], fill="navy")
            objects.append({"image_id": id, "category_id": kind, "bbox": [x, y, side, side]})
        image.save(Path(folder) / f"{id}.jpg")
        images.append({"id": id, "file_name": f"{id}.jpg", "width": image.width, "height": 80})
    kinds = [{"id": id, "name": name} for id, name in SHAPES.items()]
    path = Path(folder) / "annotations.json"
    path.write_text(json.dumps({"images": images, "annotations": objects, "categories": kinds}))
    return path


def main(path):
    data = ph.read(path, format="coco")
    train = data.random_crop(64, scale=(0.5, 1), flip=True).normalize(0.5, 0.25).shuffle(seed=0)
    batch = ph.Loader(train.batch(8, detector="transformers"))[0]

    torch.manual_seed(0)
    config = YolosConfig(
        image_size=[64, 64],
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        id2label=dict(enumerate(data.classes)),
    )
    model = YolosForObjectDetection(config)
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    print(f"One step takes the loss from {loss.item():.3f} to {model(**batch).loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("annotations", nargs="?")
    given = parser.parse_args().annotations
    with tempfile.TemporaryDirectory() as scratch:
        main(given or made_up(scratch))
