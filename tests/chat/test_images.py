import base64
import io
import os
import shutil

import chats
import numpy as np
import pytest
import torch
import transformers
from chats import learned, picture, pictured, processor, records, tokenizer, turns
from helpers import hub, loader, real, same_batches, write_jsonl
from PIL import Image, ImageFile

import packhorse as ph

IMAGE = chats.SPECIALS.index("<image>")


def as_parts(record):
    images = iter(record["images"])
    question, answer = (turn["content"] for turn in record["messages"])
    parts = [{"type": "image", "image": next(images)} for _ in range(question.count("<image>"))]
    text = [{"type": "text", "text": each} for each in (question.replace("<image>", ""), answer)]
    return turns([*parts, text[0]], text[1:])


def by_processor(model, record):
    return model.apply_chat_template(
        as_parts(record), tokenize=True, return_dict=True, return_tensors="pt"
    )


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("idefics3", "eager"),
        ("smolvlm", "sdpa"),
        ("llava", "eager"),
        ("llava", "sdpa"),
        ("qwen", "eager"),
        ("qwen", "sdpa"),
    ],
)
@torch.no_grad()
def test_packed_and_padded_loss_equal_that_of_each_sample_alone(family, attention):
    torch.manual_seed(0)
    seer, model, rows = (
        processor(family),
        chats.model(family, attention),
        pictured([1, 0, 2, 1, 0, 3]),
    )
    data, total, count = records(*rows).chat(seer), 0, 0
    for row, record in zip(data, rows, strict=True):
        alone = by_processor(seer, record)
        assert row["input_ids"].tolist() == alone["input_ids"][0].tolist()
        assert learned(row, seer) == [record["messages"][1]["content"] + "<|im_end|>"]
        total += model(**alone, labels=torch.tensor(row["labels"][None]), num_items_in_batch=1).loss
        count += sum(label != -100 for label in row["labels"])
    packs = [
        data.pack(400, max_images=3, layout=layout).batch(9) for layout in ("rows", "flat", None)
    ]
    for batches in (*packs, data.pack(400, max_images=3, align=8).batch(9), data.batch(6)):
        (batch,) = ph.Loader(batches)
        assert torch.isclose(model(**batch).loss, total / count, atol=1e-5)
    if family in (
        "llava",
        "qwen",
    ):  # Flash attention needs one row, as it can't be given the bounds.
        batch = ph.Loader(packs[2])[0]
        assert len(batch["labels"]) == 1
        assert "cu_seq_lens_q" not in batch


@pytest.mark.slow
def test_the_real_smolvlm_processor_on_photos():
    name = hub("HuggingFaceTB/SmolVLM-256M-Instruct")
    seer, photos = transformers.AutoProcessor.from_pretrained(name), real("images/clothing")
    photo = min(photos.glob("*/*"))
    rows = [{"messages": turns("<image>What is it?", photo.parent.name), "images": [str(photo)]}]
    (batch,) = ph.Loader(records(*rows).chat(name).pack(4096, max_images=18).batch(4))
    alone = by_processor(seer, rows[0])
    assert torch.equal(batch["input_ids"][:, : batch.lengths[0]], alone["input_ids"])
    assert torch.equal(batch["pixel_values"], alone["pixel_values"])
    row = {name: batch[name][0].tolist() for name in ("input_ids", "labels")}
    assert learned(row, seer) == [f" {photo.parent.name}<end_of_utterance>"]


def own(data, **options):
    return data.chat(tokenizer(), image_tokens=3, image_size=(20, 30), **options)


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_images_come_in_many_forms_and_are_decoded_only_for_batches(tmp_path, monkeypatch, opened):
    (tmp_path / "a" / "pictures").mkdir(parents=True)
    picture(0).save(tmp_path / "a/pictures/0.png")
    url = (
        "data:image/png;base64,"
        + base64.b64encode((tmp_path / "a/pictures/0.png").read_bytes()).decode()
    )
    rows = [
        {
            "image": "pictures/0.png",
            "conversations": [
                {"from": "human", "value": "<image>\nQ"},
                {"from": "gpt", "value": "A"},
            ],
        },
        {"image": "pictures\\0.png", "conversations": turns("Q", "A")},
        {"conversations": turns([{"type": "image_url", "image_url": {"url": url}}, "Q"], "A")},
        {"conversations": turns("Q", "A")},
    ]
    write_jsonl(tmp_path / "a/a.jsonl", rows)
    with monkeypatch.context() as patch:
        patch.delattr(ImageFile.ImageFile, "load")
        patch.delattr(Image.Image, "load")
        data = own(opened(tmp_path / "a/a.jsonl"))
        assert [len(row["images"]) for row in data] == [1, 1, 1, 0]
    (batch,) = loader(data.batch(4))
    assert list(batch) == ["input_ids", "attention_mask", "labels", "images"]
    assert (batch["input_ids"] == IMAGE).sum(1).tolist() == [3, 3, 3, 0]
    assert len({ids.tobytes() for ids in batch["input_ids"][:3]}) == 1
    assert np.array_equal(np.rint(batch["images"] * 255), [np.transpose(picture(0), (2, 0, 1))] * 3)
    (batch,) = loader(data.pack(99, max_images=3).batch(1))
    assert np.array_equal(batch["segment_ids"], batch.segment_ids())
    state = loader(data.batch(4)).state_dict()
    shutil.move(tmp_path / "a", tmp_path / "b")
    moved = loader(own(opened(tmp_path / "b/a.jsonl")).batch(4))
    moved.load_state_dict(state)
    assert len(next(iter(moved))["images"]) == 3


def test_each_image_goes_where_its_record_puts_it(tmp_path):
    a, b = (str(tmp_path / name) for name in ("a.png", "b.png"))
    for path in (a, b):
        picture(0).save(path)

    def images(*texts, **columns):
        row = own(records({"messages": turns(*texts), **columns}))[0]
        return row["images"], row["image_spans"][0] > np.flatnonzero(np.array(row["labels"]) > 0)[0]

    indexed = [{"type": "image", "index": n} for n in (1, 0)]
    assert images(indexed, "A", images=[a, b]) == ([b, a], False)
    assert images("Q", "A", [{"type": "text", "text": "<image>"}], "B", image=b) == ([b], True)
    attached = [{"role": "user", "content": "Q", "images": [a]}, *turns("", "A")[1:]]
    assert own(records({"messages": attached}))[0]["images"] == [a]
    with pytest.raises(ph.DataError, match="0 placeholders for 1 image"):
        images([{"type": "image", "path": a}], "A", images=[b])
    with pytest.raises(ph.DataError, match="could each be the images"):
        images("Q", "A", images=[a], image=b)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_turned_photo_costs_what_its_upright_form_does(format):
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    picture(0, 8, 30).save(stream, format, exif=exif)
    if format == "PNG":  # The tag is moved behind the pixels.
        png = stream.getvalue()
        start, stop = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
        stream = io.BytesIO(png[:start] + png[stop:-12] + png[start:stop] + png[-12:])
    data = records(
        *(
            {"question": "Q", "answer": "A", "image": i}
            for i in (stream.getvalue(), picture(0, 30, 8))
        )
    )
    (batch,) = loader(data.chat(processor("idefics3")).batch(2))
    assert np.array_equal(*batch["input_ids"])


def test_bad_images_are_named_and_a_changed_one_is_noticed(tmp_path):
    seer, path = processor("qwen"), tmp_path / "0.png"
    data = ph.read(
        write_jsonl(tmp_path / "a.jsonl", [{"question": "Q", "answer": "A", "image": "0.png"}] * 2)
    )
    with pytest.raises(ph.DataError, match=r"line 1: the image .*0.png.* No such file.*root="):
        data.chat(seer)
    path.write_text("hello")
    with pytest.raises(ph.DataError, match="line 1: the image .* can't be read: it is none of"):
        data.chat(seer)
    picture(0, 8, 8).save(path)
    small = data.chat(seer)
    picture(0, 32, 32).save(path)
    with pytest.raises(
        ph.DataError, match="line 1: an image was planned with 1 token, and takes 16"
    ):
        loader(small.batch(1))[0]
    large = data.chat(seer)
    assert large.num_tokens == small.num_tokens + 30
    os.truncate(path, 200)
    skipping = loader(large.pack(99).batch(1), on_error="skip")
    assert ([batch.filler for batch in skipping], skipping.stats().skipped_rows) == ([True], 2)
    with pytest.raises(ph.DataError, match="Row 0: it has 2 placeholders for 1 image"):
        records({"question": "<image><image>", "answer": "A", "image": picture(0)}).chat(seer)


def test_truncation_keeps_each_image_whole_with_its_tokens():
    record = {"messages": turns("<image>", "A", "<image>", "B"), "images": [picture(0), picture(1)]}
    data = own(records(record))
    second = data[0]["image_spans"][2]
    for batches in (
        data.pack(second + 2, overflow="truncate").batch(1),
        data.pack(99, max_images=1, overflow="truncate").batch(1),
        data.batch(1, max_length=second + 2, overflow="truncate"),
    ):
        (batch,) = loader(batches)
        assert ((batch["input_ids"] == IMAGE).sum(), len(batch["images"])) == (3, 1)
        assert (batch["labels"] != -100).sum() == 2
    with pytest.raises(ph.DataError, match="at most 1 image, found 2"):
        data.pack(99, max_images=1, overflow="error")


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen"])
@pytest.mark.parametrize("packed", [False, True])
def test_every_rank_has_an_image_in_a_step_where_any_has_one(family, packed):
    torch.manual_seed(0)
    data, model = records(*pictured([0, 1, 0, 0, 1])).chat(processor(family)), chats.model(family)
    data = data.pack(int(max(map(len, data["labels"]))), method="greedy") if packed else data
    steps = [
        list(
            zip(
                *(ph.Loader(data.batch(1, dummy_image=on), rank=r, world_size=2) for r in (0, 1)),
                strict=True,
            )
        )
        for on in (False, True)
    ]
    added = 0
    for before, after in zip(*steps, strict=True):
        seen = any("pixel_values" in batch for batch in before)
        assert ["pixel_values" in batch for batch in after] == [seen, seen]
        for old, new in zip(before, after, strict=True):
            assert new.dummy_image == (seen and "pixel_values" not in old)
            if new.dummy_image:
                model.zero_grad()
                (loss := model(**new).loss).backward()
                patches = next(p for name, p in model.named_parameters() if "patch_emb" in name)
                assert torch.isclose(loss, model(**old).loss, atol=1e-5)
                assert patches.grad.abs().max() == 0
                added += 1
    assert added


def test_a_dataset_of_your_own():
    def row(n):
        ids = [9] * 2 * (n % 3) + [1, 2, 3]
        images = [torch.full((3, 2, 2), float(n))] * (n % 3)
        return {"input_ids": ids, "labels": [-100] * (len(ids) - 1) + [3], "images": images}

    rows = list(map(row, range(12)))
    data, costs = ph.from_dataset(rows).shuffle(), {"images": [n % 3 for n in range(12)]}
    costs["lengths"] = [len(each["labels"]) for each in rows]
    packs = [data.pack(20, max_images=4, **given).batch(2) for given in (costs, {})]
    assert same_batches(*map(loader, packs))
    for batches in (packs[0], data.batch(5)):
        for batch in loader(batches):
            assert batch["images"][:, 0, 0, 0].tolist() == [
                n for n in batch.rows for _ in range(n % 3)
            ]
            assert (batch["labels"] == 3).sum() == len(batch.rows)
    with pytest.raises(ph.DataError, match="planned with 0 images, and has"):
        list(loader(data.pack(20, images=[0] * 12).batch(2)))


def test_a_dummy_image_is_aligned_too():
    data = own(records(*pictured([1, 0]))).map(lambda row: {"w": row["input_ids"] + 1.0})
    batches = data.pack(64, align=64, method="greedy", keep="w").batch(1, dummy_image=True)
    batch = loader(batches, rank=1, world_size=2)[0]
    assert batch.dummy_image
    assert batch["cu_seqlens_padded"].tolist() == [0, 64, 128]
    assert np.diff(batch["cu_seqlens"]).tolist() == (batch["segment_ids"] > 0).sum(1).tolist()
    assert (batch["w"] > 0).sum(1).tolist() == [len(data[1]["input_ids"]), 0]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_guarantees_hold_with_images(tmp_path, streamed):
    data = records(*pictured([1, 0, 2, 0, 0, 1, 3, 0, 0]))
    data = own(data.stream(3) if streamed else data).shuffle()
    batches = data.pack(60, max_images=3).batch(1, dummy_image=streamed)
    ph.testing.check_pipeline(batches, world_sizes=[3], workers=2)
    if not streamed:
        with loader(batches, workers=1, executor="processes") as workers:
            assert same_batches(workers, loader(batches))
        saved = records(*pictured([1, 2])).chat(processor("qwen"))
        saved.save(tmp_path / "store")
        assert same_batches(loader(ph.read(tmp_path / "store").batch(2)), loader(saved.batch(2)))
