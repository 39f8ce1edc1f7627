"""No argument of Transformers' Trainer that bears on the data is ignored."""

import pytest
import torch
from families import tiny, tokenizer_of
from integrations import stacks
from integrations.test_transformers import trainer_for

import packhorse as ph

pytestmark = pytest.mark.slow
DOCS = ph.from_tokens([[4 + (n + i) % 8 for i in range(9 + n)] for n in range(12)])


def test_a_data_collator_is_refused_and_masks_repeatably_in_the_pipeline(tmp_path):
    import transformers

    file = tokenizer_of(tiny("bert"), tmp_path) + "/tokenizer.json"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=file, pad_token="_", mask_token="#"
    )
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)

    def fit(data, collator=masking, resume=None):
        model, seen = tiny("bert", "MaskedLM"), []
        model.register_forward_pre_hook(lambda _, __, batch: seen.append(batch), with_kwargs=True)
        options = {"max_steps": 4, "save_strategy": "steps", "parts": {"data_collator": collator}}
        trainer_for(tmp_path, model, data, **options).train(resume)
        return [batch["input_ids"].tolist() for batch in seen], stacks.weights(model)

    for data in (
        DOCS.batch(3, labels=True),
        DOCS.batch(3, collate=torch.utils.data.default_collate),
    ):
        with pytest.raises(
            ph.PipelineError, match="LanguageModeling, would never.*collate=collator"
        ):
            fit(data)
    seen, weights = fit(DOCS.batch(3, collate=masking))
    assert all(any(3 in row for row in batch) for batch in seen)
    assert seen[:4] != seen[4:]  # The second epoch has other masks.
    again, resumed = fit(DOCS.batch(3, collate=masking), resume=f"{tmp_path}/checkpoint-2")
    assert again == seen[4:]
    assert resumed.equal(weights)

    for done in (
        transformers.DataCollatorWithPadding(tokenizer),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    ):
        fit(DOCS.batch(3, labels=True), done)
    parts = {"data_collator": masking}
    trainer = trainer_for(tmp_path, tiny("llama"), parts=parts)
    with pytest.raises(ph.PipelineError, match="trainer.data_collator = None"):
        trainer.evaluate(DOCS.batch(3, labels=True))
    trainer.data_collator = None
    assert trainer.evaluate(DOCS.batch(3, labels=True))["eval_loss"] > 0


@pytest.mark.parametrize(
    ("name", "value", "meeting"),
    [
        ("per_device_train_batch_size", 4, lambda: DOCS.batch(4)),
        ("dataloader_drop_last", True, lambda: DOCS.batch(3, drop_last=True)),
        ("data_seed", 7, lambda: DOCS.shuffle(seed=7).batch(3)),
        ("train_sampling_strategy", "group_by_length", lambda: DOCS.shuffle().bucket(3)),
        ("train_sampling_strategy", "sequential", lambda: DOCS.batch(3)),
    ],
)
def test_an_argument_that_the_pipeline_does_not_meet_is_refused(name, value, meeting, tmp_path):
    trainer = trainer_for(tmp_path, stacks.Bigram(), DOCS.shuffle().batch(3), **{name: value})
    with pytest.raises(ph.PipelineError, match=f"{name}=.?{value}.? would have no effect"):
        trainer.train()
    trainer.train_dataset = meeting()
    assert len(trainer.get_train_dataloader())


def test_a_sampler_of_a_subclass_is_refused(tmp_path):
    trainer = trainer_for(tmp_path, stacks.Bigram(), DOCS.batch(3))
    type(trainer)._get_train_sampler = lambda *_: None
    with pytest.raises(ph.PipelineError, match=r"_get_train_sampler .* \.sample\(\)"):
        trainer.train()
