"""TRL's trainers on pipelines, against TRL's own on the same records."""

import functools
import gc
import re

import pytest
from helpers import write_jsonl

import packhorse as ph

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trl")]
each_kind = pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
METRICS = {
    "SFT": ["loss", "entropy", "mean_token_accuracy"],
    "DPO": ["loss", "rewards/chosen", "rewards/accuracies", "rewards/margins", "logps/rejected"],
    "Reward": ["loss", "mean_reward", "accuracy", "margin"],
}


@pytest.fixture(scope="module")
def runs():
    """Imported here, since TRL takes long to import even where these tests are left out."""
    pytest.importorskip("trl")
    from integrations import trl_runs

    gc.freeze()  # Each run of a Trainer collects garbage, which takes longer than its steps.
    yield trl_runs
    gc.unfreeze()


@pytest.fixture(scope="module")
def ranks(runs, tmp_path_factory):
    from integrations.stacks import run_ranks

    runs.write_files(folder := tmp_path_factory.mktemp("ranks"))
    return run_ranks(runs.__file__, folder)


@pytest.fixture(scope="module")
def reference(runs, tmp_path_factory):
    """TRL's own evaluation, and its step, on so many of the records in one batch."""
    import datasets

    @functools.cache
    def run(kind, count=runs.ROWS):
        data = datasets.Dataset.from_list(runs.records(kind, count))
        sizes = {"per_device_train_batch_size": count, "per_device_eval_batch_size": count}
        made = runs.trainer(kind, data, tmp_path_factory.mktemp("trl"), library=runs.trl, **sizes)
        return {"evaluated": made.evaluate(data)} | runs.trained(made)

    return run


def check_metrics(found, wanted, names, prefix=""):
    for name in names:
        assert found[prefix + name] == pytest.approx(wanted[prefix + name], abs=2e-4), name


def check_step(found, wanted, names=("loss",)):
    check_metrics(found["logs"][0], wanted["logs"][0], names)
    assert found["weights"].allclose(wanted["weights"], atol=1e-5)


def check_resumed(whole, resumed, runs):
    assert len(whole["seen"]) == runs.STEPS
    assert resumed["seen"] == whole["seen"][runs.SAVED :]
    assert resumed["weights"].equal(whole["weights"])


def check_uneven(found, kind, reference):
    check_step(found, reference(kind))
    check_step(found["alone"], reference(kind, 1), [*METRICS[kind], "num_tokens"])
    # TRL's metrics of tokens are means over batches, so they depend on how the rows are dealt.
    names = ["loss"] if kind == "SFT" else METRICS[kind]
    check_metrics(found["logs"][0], reference(kind)["logs"][0], [*names, "num_tokens"])
    for evaluated, count in zip(found["evaluated"], (3, 13), strict=True):
        check_metrics(evaluated, reference(kind, count)["evaluated"], names, "eval_")


@each_kind
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_first_step_is_that_of_trl(kind, side, runs, reference, tmp_path):
    made = runs.trainer(kind, runs.rows(kind, tmp_path).batch(runs.ROWS, side=side), tmp_path)
    found = runs.trained(made)
    check_step(found, reference(kind), [*METRICS[kind], "num_tokens"])
    untrained = next(runs.model(kind).parameters()).flatten()
    assert not found["weights"][: len(untrained)].allclose(untrained, atol=1e-4)


@pytest.mark.parametrize("layout", ["rows", "flat"])
def test_packed_chats_are_learned_as_they_are_alone(layout, runs, reference, tmp_path):
    packs = runs.rows("SFT", tmp_path).pack(256, layout=layout)
    assert len(packs) < runs.ROWS / 2
    options = {"packing": True, "max_length": 256, "padding_free": layout == "flat"}
    made = runs.trainer("SFT", packs.batch(8), tmp_path, assistant_only_loss=True, **options)
    check_step(runs.trained(made), reference("SFT"), METRICS["SFT"])
    assert made.args.assistant_only_loss
    end = runs.tokenizer().convert_tokens_to_ids("<|im_end|>")
    assert end in made.model.generation_config.eos_token_id


def test_a_model_that_mixes_packed_chats_is_refused(runs, tmp_path):
    made = runs.trainer("SFT", runs.rows("SFT", tmp_path).pack(256).batch(2), tmp_path)
    attention = made.model.model.layers[0].self_attn
    attention.register_forward_hook(lambda _, __, out: (out[0].cumsum(1), *out[1:]))
    with pytest.raises(ph.PackhorseError, match="does not keep packed documents apart"):
        made.train()


@each_kind
def test_one_rank_resumes_exactly(kind, runs, tmp_path):
    check_resumed(*runs.through_a_resume(kind, tmp_path), runs)


@each_kind
def test_two_ranks_resume_exactly(kind, runs, ranks):
    for rank in ranks:
        check_resumed(*rank[kind][0], runs)
    first, second = (rank[kind][0][0] for rank in ranks)
    assert first["seen"] != second["seen"]
    assert first["weights"].equal(second["weights"])


@each_kind
def test_the_sizes_of_batches_change_nothing(kind, runs, reference, tmp_path):
    check_uneven(runs.uneven(kind, tmp_path), kind, reference)


@each_kind
def test_ranks_and_fillers_change_nothing(kind, ranks, reference):
    assert ranks[1][kind][1]["alone"]["seen"] == [None]
    for rank in ranks:
        check_uneven(rank[kind][1], kind, reference)


@each_kind
def test_other_data_is_handled_as_trl_does(kind, runs, reference, tmp_path):
    import datasets

    theirs = datasets.Dataset.from_list(runs.records(kind))
    both = {"theirs": theirs, "ours": ph.Loader(runs.rows(kind, tmp_path).bucket(max_tokens=400))}
    sizes = {"per_device_train_batch_size": runs.ROWS, "per_device_eval_batch_size": runs.ROWS}
    made = runs.trainer(kind, theirs, tmp_path, arguments={"eval_dataset": both}, **sizes)
    wanted = reference(kind)["evaluated"]["eval_loss"]
    for found in (made.evaluate(), made.evaluate(both)):
        assert [found[f"eval_{name}_loss"] for name in both] == pytest.approx(
            [wanted] * 2, abs=1e-4
        )
    check_step(runs.trained(made), reference(kind), METRICS[kind])


@each_kind
def test_a_stream_is_trained_on_for_max_steps(kind, runs, reference, tmp_path):
    write_jsonl(path := tmp_path / "a.jsonl", runs.records(kind))
    batches = ph.stream(path).chat(runs.tokenizer()).batch(runs.ROWS)
    with pytest.raises(ph.PipelineError, match="set max_steps"):
        runs.trainer(kind, batches, tmp_path, max_steps=-1)
    check_step(runs.trained(runs.trainer(kind, batches, tmp_path)), reference(kind))


def test_trls_own_collator_may_make_the_batches(runs, reference, tmp_path):
    import datasets
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    theirs = runs.trainer("DPO", datasets.Dataset.from_list(runs.records("DPO")), tmp_path)
    columns = theirs.train_dataset.select_columns(["prompt_ids", "chosen_ids", "rejected_ids"])
    collator = DataCollatorForPreference(runs.tokenizer().pad_token_id)
    batches = ph.from_dict(columns.to_dict()).batch(runs.ROWS, collate=collator)
    check_step(runs.trained(runs.trainer("DPO", batches, tmp_path)), reference("DPO"))


def test_reference_log_probabilities_come_from_columns(runs, tmp_path):
    given = [{"ref_chosen_logps": -80.0 - n, "ref_rejected_logps": -30.0 + n} for n in range(3)]
    records = [row | logps for row, logps in zip(runs.records("DPO", 3), given, strict=True)]
    write_jsonl(path := tmp_path / "a.jsonl", records)
    batches = ph.read(path).chat(runs.tokenizer()).batch(3)
    made = runs.trainer("DPO", batches, tmp_path, precompute_ref_log_probs=True, beta=0.5)
    (log,) = runs.trained(made)["logs"]
    assert log["rewards/chosen"] == pytest.approx(0.5 * (log["logps/chosen"] + 81), abs=1e-4)
    assert log["rewards/rejected"] == pytest.approx(0.5 * (log["logps/rejected"] + 29), abs=1e-4)


def padded(**options):
    return lambda rows, texts: rows().batch(2, **options)


def packed(length=128, **options):
    return lambda rows, texts: rows().pack(length, **options).batch(2)


def learning_all(rows, texts):
    return rows(learn="all").batch(2)


OPTIONS = [
    ("SFT", {"max_length": 128}, padded(), padded(max_length=128)),
    ("SFT", {"max_length": 128}, packed(256), packed(128)),
    ("DPO", {"max_length": 128}, padded(max_length=200), padded(max_length=128)),
    ("Reward", {"max_length": 128}, padded(), padded(max_length=128)),
    ("Reward", {"pad_to_multiple_of": 8}, padded(), padded(pad_to=16)),
    ("SFT", {"packing": True}, padded(), packed()),
    ("SFT", {"padding_free": True}, packed(), packed(layout="flat")),
    ("SFT", {"shuffle_dataset": True}, padded(), lambda rows, _: rows().shuffle(seed=42).batch(2)),
    ("SFT", {"assistant_only_loss": True}, learning_all, padded()),
    ("SFT", {"completion_only_loss": True}, lambda _, texts: texts.pack(64).batch(2), packed()),
    ("SFT", {"completion_only_loss": False}, packed(), learning_all),
    (
        "SFT",
        {"packing_strategy": "bfd_split", "packing": True},
        packed(),
        lambda _, texts: texts.pack(8, overflow="split").batch(2),
    ),
    (
        "SFT",
        {"packing_strategy": "wrapped", "packing": True},
        packed(),
        lambda _, texts: texts.windows(8, labels=True).batch(2),
    ),
    ("SFT", {"dataset_text_field": "body"}, padded(), None),
    ("DPO", {"precompute_ref_log_probs": True}, padded(), None),
    ("DPO", {"padding_free": True}, padded(), None),
    pytest.param(
        *("DPO", {"truncation_mode": "keep_end"}, padded(), None),
        marks=pytest.mark.filterwarnings("ignore::FutureWarning"),
    ),
]


@pytest.mark.parametrize(("kind", "options", "unmet", "met"), OPTIONS)
def test_an_option_is_met_or_refused(kind, options, unmet, met, runs, tmp_path):
    rows = functools.partial(runs.rows, kind, tmp_path)
    texts = ph.from_dict({"text": ["The sum is four. " * 3] * 4}).tokenize(runs.tokenizer())
    with pytest.raises(ph.PipelineError, match=f"^{next(iter(options))}.* would have no effect"):
        runs.trainer(kind, unmet(rows, texts), tmp_path, **options).train()
    if met is not None:
        assert runs.trainer(kind, met(rows, texts), tmp_path, **options).train().training_loss > 0


def test_options_that_trl_would_apply_to_the_text_are_refused(runs, tmp_path):
    def refused(name, data, arguments=None, **options):
        arguments = {"processing_class": runs.chats.tokenizer(runs.TEMPLATE)} | (arguments or {})
        with pytest.raises(ph.PipelineError, match=f"^{name}.* would have no effect"):
            runs.trainer("SFT", data, tmp_path, arguments=arguments, **options)

    chats = runs.rows("SFT", tmp_path)
    (template := tmp_path / "a.jinja").write_text(runs.chats.CHATML)
    refused("chat_template_path", chats.batch(2), chat_template_path=str(template))
    refused("formatting_func", chats.batch(2), {"formatting_func": str})
    held_out = {"eval_dataset": chats.pack(128).batch(2)}
    refused("eval_packing", chats.batch(2), held_out, eval_packing=False)
    texts = ph.from_dict({"text": ["The sum."]}).tokenize(runs.tokenizer())
    refused("eos_token", texts.pack(8).batch(2), eos_token="<|im_end|>")
    with pytest.warns(FutureWarning):
        refused("pad_token", chats.batch(2), pad_token="<s>")


def test_data_of_another_kind_is_refused(runs, tmp_path):
    pairs, chats = runs.rows("DPO", tmp_path), runs.rows("SFT", tmp_path)
    texts = ph.from_dict({"text": ["The sum."] * 2}).tokenize(runs.tokenizer())
    margins = runs.rows("Reward", tmp_path)
    weighted = ph.from_dict({"input_ids": [[5, 6, 7]], "weights": [[1.0, 0.5, 2.0]]})
    unweighted = weighted.remove_columns("weights")
    answers = runs.rows("DPO", tmp_path, fields={"completion": "chosen"})
    for kind, wrong, message, right in [
        ("SFT", pairs.batch(2), 'fields={"completion": "chosen"}', answers.batch(2)),
        ("SFT", texts.batch(2), "labels=True", texts.batch(2, labels=True)),
        ("SFT", weighted.batch(1, labels=True), '"weights"', unweighted.batch(1, labels=True)),
        ("SFT", chats, "End it with .batch(8)", chats.batch(8)),
        ("DPO", chats.batch(2), "needs preference pairs", pairs.batch(2)),
        ("Reward", pairs.pack(256).batch(2), "without .pack()", pairs.bucket(max_tokens=256)),
        ("DPO", margins.batch(2), "remove_columns", margins.remove_columns("margin").batch(2)),
    ]:
        with pytest.raises(ph.PipelineError, match=re.escape(message)):
            runs.trainer(kind, wrong, tmp_path).train()
        assert runs.trainer(kind, right, tmp_path).train().training_loss > 0


def test_a_missing_margin_is_refused_with_its_line(runs, tmp_path):
    records = runs.records("Reward", 3)
    del records[1]["margin"]
    write_jsonl(path := tmp_path / "a.jsonl", records)
    with pytest.raises(ph.DataError, match=r'a.jsonl, line 2, column "margin"'):
        runs.trainer("Reward", ph.read(path).chat(runs.tokenizer()).batch(3), tmp_path).train()


def test_rows_beyond_trls_default_length_are_warned_of(runs, tmp_path):
    batches = ph.from_tokens([[5] * 1030]).batch(1, labels=True)
    with pytest.warns(ph.PackhorseWarning, match="max_length=1024 is not applied"):
        runs.trainer("SFT", batches, tmp_path).train()
    runs.trainer("SFT", batches, tmp_path, max_length=None).train()


def test_sft_refuses_labels_that_are_not_next_tokens(runs, tmp_path):
    tokenizer = runs.tokenizer()
    data = ph.from_dict({"text": ["a b"], "answer": ["c d"], "words": [["a"]], "tags": [[1]]})
    for rows in (
        data.tokenize(tokenizer, target="answer", eos=False),
        data.stream().tokenize(tokenizer, target="answer", eos=False),
        data.tokenize(tokenizer, column="words", word_labels="tags"),
        data.tokenize(tokenizer).mask_tokens(tokenizer, mask_token=5),
    ):
        with pytest.raises(ph.PipelineError, match=r"Transformers' Trainer.*template=.plain"):
            runs.trainer("SFT", rows.batch(1), tmp_path)
    with pytest.raises(ph.PipelineError, match="Leave out generation=True"):
        runs.trainer("SFT", runs.rows("SFT", tmp_path, generation=True).batch(1), tmp_path)
    fields = {"prompt": "text", "completion": "answer"}
    plain = data.chat(tokenizer, template="plain", fields=fields)
    assert runs.trained(runs.trainer("SFT", plain.batch(1), tmp_path))["logs"][0]["loss"] > 0
