import copy
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import documents
from integrations import stacks

import packhorse as ph

pytestmark = pytest.mark.slow
SAVED = {"checkpoint-8": 16, "checkpoint-6": stacks.STEPS}
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(dropout=0.0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=stacks.VOCABULARY, attention_dropout=dropout, **SIZES)
    return LlamaForCausalLM(config)


def trainer_for(folder, model, train=None, *, parts=None, **options):
    from transformers import TrainingArguments

    from packhorse.integrations.transformers import Trainer

    class Noting(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            if model.training and isinstance(inputs, ph.PackedBatch):
                assert inputs["use_cache"] is False
                assert "cu_seq_lens_q" in inputs
                self.notes.append(stacks.note(inputs, loss))
            return loss

    usual = {
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": stacks.RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "num_train_epochs": stacks.ROUNDS,
        "gradient_accumulation_steps": stacks.ACCUMULATE,
        "save_strategy": "no",
        "save_steps": 2,
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(str(folder), **usual | options)
    trainer = Noting(model, arguments, train_dataset=train, **parts or {})
    trainer.notes = []
    return trainer


def fit(folder, resume=None, data=None, model=None, **options):
    trainer = trainer_for(folder, model or llama(), data or stacks.training(), **options)
    trainer.train(resume and f"{folder}/{resume}")
    return {"notes": trainer.notes, "weights": stacks.weights(trainer.model)}


def evaluate(folder, model):
    def guesses(prediction):
        real = prediction.label_ids != -100
        assert len(prediction.losses) == len(prediction.inputs) == len(real)
        return {"sum": int((prediction.predictions.argmax(-1) * prediction.label_ids)[real].sum())}

    parts = {"eval_dataset": stacks.held_out(), "compute_metrics": guesses}
    trainer = trainer_for(folder, model, parts=parts, include_for_metrics=["loss", "inputs"])
    labels = trainer.predict(stacks.held_out()["filler"]).label_ids
    return trainer.evaluate() | {"labels": labels.tolist()}


def classifier():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return BertForSequenceClassification(BertConfig(vocab_size=20, **SIZES, **still))


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line = torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        guess = self.line(x[:, None])[:, 0]
        return {"loss": ((guess - labels) ** 2).mean(), "logits": guess}


def encoded(rows):
    from transformers import BatchEncoding

    columns = torch.utils.data.default_collate(rows)
    return BatchEncoding({"input_ids": columns["input_ids"].long(), "labels": columns["topic"]})


def one_row_kinds():
    """A model with its one row, for each form of filler: padding or no rows, ours or collated."""
    text = {"input_ids": [[3, 4, 5]], "topic": [1]}
    point = ph.from_dict({"x": np.float32([2]), "labels": np.float32([1])})
    return {
        "padding": (classifier(), ph.from_dict(text).batch(1, labels="topic")),
        "encoded": (classifier(), ph.from_dict(text).batch(1, collate=encoded)),
        "empty": (Regressor(), point.batch(1)),
        "collated": (Regressor(), point.batch(1, collate=torch.utils.data.default_collate)),
    }


def on_one_row(folder):
    found = {}
    for name, (model, data) in one_row_kinds().items():
        trainer = trainer_for(folder, model, data, num_train_epochs=1)
        output = trainer.predict(data)
        # BERT takes the Trainer's count of labels and ignores it, which mis-scales any data's loss.
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        found[name] = output.metrics["test_loss"], len(output.predictions), stacks.weights(model)
    return found


def as_peers(folder):
    """Accelerate refuses tensor parallelism on the CPU, so a whole model only says that it has it."""
    trainer = trainer_for(folder, llama(), stacks.training(), max_steps=2)
    trainer.model._tp_size = 2
    output = trainer.predict(stacks.held_out()["uneven"])
    trainer.train()
    scores = {"loss": output.metrics["test_loss"], "rows": len(output.predictions)}
    return {"notes": trainer.notes, "weights": stacks.weights(trainer.model)} | scores


class Echo(torch.nn.Linear):
    def forward(self, input_ids, labels, **_):
        return {"loss": self.weight.sum(), "logits": input_ids[:, 0]}


def misplaced(folder):
    """How many of the predictions and labels are not at their row, for each kind of buckets."""

    def count(prediction):
        parts = prediction.predictions, prediction.label_ids
        parts = [np.concatenate(part) if isinstance(part, list) else part for part in parts]
        return {"misplaced": sum(int((part != expected).sum()) for part in parts)}

    ids = [[row + 1] * (1 + row * 7 % 23) for row in range(204)]
    rows, found = ph.from_dict({"input_ids": ids, "row": range(1, 205)}), []
    for data in (rows, rows.shuffle(seed=1), rows.stream(shards=4).shuffle(seed=1)):
        expected, batches = [row["row"] for row in data], data.bucket(max_tokens=99, labels="row")
        for joined in (True, False):
            options = {"parts": {"compute_metrics": count}, "eval_do_concat_batches": joined}
            output = trainer_for(folder, Echo(1, 1), **options).predict(batches)
            found += [count(output)["misplaced"], output.metrics["test_misplaced"]]
    return found


def sharded(folder):
    """The verdicts on two models whose weights are dealt out, where one rank has only a filler."""
    from families import tiny
    from torch.distributed.fsdp import fully_shard

    verdicts = []
    for family in ("llama", "bloom"):
        model = tiny(family)
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for part in (model.base_model.get_input_embeddings(), model)[family == "bloom" :]:
            fully_shard(part, mesh=mesh)
        trainer = trainer_for(folder, model)
        try:
            verdicts.append(len(trainer.predict(documents([3, 4]).pack(8).batch(1)).predictions))
        except ph.PipelineError as error:
            verdicts.append(str(error).split(":")[0])
    return verdicts


def stream():
    return documents(stacks.LENGTHS).stream(shards=4).shuffle(seed=0, buffer=6).pack(16).batch(1)


def main(folder):
    runs = {"straight": fit(folder, save_strategy="steps")}
    torch.distributed.barrier()
    runs |= {name: fit(folder, name) for name in SAVED}
    runs["stream"] = fit(f"{folder}/stream", data=stream(), max_steps=9, save_strategy="steps")
    torch.distributed.barrier()
    runs["stream resumed"] = fit(f"{folder}/stream", "checkpoint-4", stream(), max_steps=9)
    runs |= {"scores": evaluate(folder, llama()), "one row": on_one_row(folder)}
    runs |= {"peers": as_peers(folder), "misplaced": misplaced(folder), "sharded": sharded(folder)}
    stacks.save(folder, torch.distributed.get_rank(), runs)


def test_the_trainer_on_two_ranks(tmp_path):
    ranks = stacks.run_ranks(__file__, tmp_path)
    stacks.check_stack(ranks, llama(), SAVED)
    alone = fit(tmp_path, "checkpoint-8", gradient_accumulation_steps=2 * stacks.ACCUMULATE)
    stacks.check_goes_on_alone(ranks, 16, alone)

    for rank in ranks:
        assert rank["misplaced"] == [0] * 12
        assert rank["sharded"] == [1, "FSDPBloomForCausalLM does not keep packed documents apart"]
        assert len(rank["stream"]["notes"]) == 18
        assert rank["stream resumed"]["notes"] == rank["stream"]["notes"][8:]

    alone, loss = evaluate(tmp_path, llama()), stacks.held_out_loss(llama())
    assert len(alone["labels"]) == 7
    for scores in (alone, *(rank["scores"] for rank in ranks)):
        assert scores["labels"] == alone["labels"]
        for name in stacks.held_out():
            assert scores[f"eval_{name}_loss"] == pytest.approx(loss, abs=1e-5)
            assert scores[f"eval_{name}_sum"] == alone["eval_uneven_sum"]

    # The row is a quarter of its step, and the fillers add nothing. Both ranks learn from it.
    for name, (model, data) in one_row_kinds().items():
        before, loss = stacks.weights(model), model(**ph.Loader(data)[0])["loss"]
        loss.backward()
        slope = torch.cat([each.grad.flatten() for each in model.parameters()])
        for score, rows, after in (rank["one row"][name] for rank in ranks):
            assert (score, rows) == (pytest.approx(loss.item()), 1), name
            torch.testing.assert_close(after, before - stacks.RATE * slope / 4, msg=name)

    expected = [stacks.documents_in(b) for b in ph.Loader(stacks.training(), epoch=0).take(4)]
    for peer in (rank["peers"] for rank in ranks):
        assert [each["documents"] for each in peer["notes"]] == expected
        assert (peer["loss"], peer["rows"]) == (pytest.approx(stacks.held_out_loss(llama())), 7)
        plain = stacks.plain_training(llama(), [peer["notes"]])
        torch.testing.assert_close(peer["weights"], stacks.weights(plain))


def test_predictions_over_buckets_stand_where_their_rows_do(tmp_path):
    assert misplaced(tmp_path) == [0] * 12


def test_a_look_at_a_batch_and_an_epoch_that_ends_early_lose_nothing(tmp_path):
    from transformers import TrainerCallback

    class Hasty(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    loader, parts = ph.Loader(stacks.training()), {"callbacks": [Hasty()]}
    trainer = trainer_for(tmp_path, llama(), loader, parts=parts, num_train_epochs=2)
    next(iter(trainer.get_train_dataloader()))
    trainer.train()
    expected = ph.Loader(stacks.training(), accumulate=2, epoch=0).take(4 + 24)
    assert [each["documents"] for each in trainer.notes] == list(map(stacks.documents_in, expected))


def test_dropout_resumes_too_and_a_checkpoint_without_the_state_is_refused(tmp_path):
    whole = fit(tmp_path, model=llama(0.5), max_steps=3, save_strategy="steps")["notes"]
    shutil.rmtree(tmp_path / "checkpoint-3")
    trainer = trainer_for(tmp_path, llama(0.5), stacks.training(), max_steps=3)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.notes == whole[4:]

    with pytest.raises(ph.StateError, match="another pipeline.*ignore_data_skip=True"):
        fit(tmp_path, "checkpoint-2", stacks.held_out()["filler"])
    (tmp_path / "checkpoint-2/packhorse_state.json").unlink()
    with pytest.raises(ph.StateError, match="packhorse_state.json: There is no such file"):
        fit(tmp_path, "checkpoint-2")
    with pytest.warns(ph.PackhorseWarning, match="begins anew"):
        anew = fit(tmp_path, "checkpoint-2", max_steps=3, ignore_data_skip=True)["notes"]
    assert [each["documents"] for each in anew] == [each["documents"] for each in whole[:2]]


def test_steps_are_skipped_on_resuming(tmp_path):
    from transformers import TrainerCallback

    class Skipping(TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.get_train_dataloader().loader.skip(4, 6)

    whole = fit(tmp_path, max_steps=4, save_strategy="steps")["notes"]
    parts = {"callbacks": [Skipping()]}
    trainer = trainer_for(tmp_path, llama(), stacks.training(), parts=parts, max_steps=3)
    trainer.train(f"{tmp_path}/checkpoint-2")
    assert [e["documents"] for e in trainer.notes] == [e["documents"] for e in whole[6:]]


def test_a_checkpoint_on_a_signal_does_not_count_the_unfinished_step(tmp_path, monkeypatch):
    from transformers import TrainerCallback

    class Preempted(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            manager.is_checkpoint_requested = state.global_step == 2

    monkeypatch.setattr("signal.signal", lambda *_: None)  # The handler would outlive the test.
    parts = {"callbacks": [Preempted()]}
    first = trainer_for(
        tmp_path, llama(), stacks.training(), parts=parts, enable_jit_checkpoint=True
    )
    (manager,) = (
        c.jit_manager for c in first.callback_handler.callbacks if hasattr(c, "jit_manager")
    )
    first.train()
    assert fit(tmp_path, "checkpoint-2", max_steps=3)["notes"] == first.notes[4:]


def test_metrics_by_the_batch_are_told_of_the_last_one(tmp_path):
    def rows(prediction, compute_result):
        seen.append((len(prediction.label_ids), compute_result))
        return {"batches": len(seen)}

    seen = []
    trainer = trainer_for(
        tmp_path, llama(), parts={"compute_metrics": rows}, batch_eval_metrics=True
    )
    assert trainer.evaluate(stacks.held_out()["uneven"])["eval_batches"] == 4
    assert seen == [(2, False), (2, False), (2, False), (1, True)]


@pytest.mark.parametrize("shape", ["flat", "padded", "bucket"])
def test_the_loss_is_the_mean_over_all_labels_for_any_shape_of_batch(tmp_path, shape):
    docs = documents(stacks.LENGTHS[:15])
    data = {
        "flat": lambda: docs.pack(16, layout="flat").batch(3),
        "padded": lambda: docs.batch(4, labels=True),
        "bucket": lambda: docs.bucket(max_tokens=40, labels=True),
    }[shape]()
    trainer = trainer_for(tmp_path, llama(), data, num_train_epochs=1)
    trainer.compute_loss = super(type(trainer), trainer).compute_loss
    trainer.train()
    output = trainer.predict(data)
    assert output.metrics["test_loss"] == pytest.approx(stacks.held_out_loss(trainer.model))
    assert (output.label_ids != -100).sum() == sum(stacks.LENGTHS[:15]) - 15


def test_the_mixin_goes_with_another_trainer(tmp_path):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config
    from transformers import T5ForConditionalGeneration as T5

    from packhorse.integrations.transformers import TrainerMixin

    class Mine(TrainerMixin, Seq2SeqTrainer):
        pass

    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    model = T5(T5Config(vocab_size=9, decoder_start_token_id=0, **sizes))
    pairs = {"input_ids": [[2, 3], [4], [5, 6, 7]], "labels": [[3], [4, 5, 6, 1], [7, 1]]}
    generating = {"predict_with_generate": True, "generation_max_length": 4}
    arguments = Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, max_steps=2, **generating)
    trainer = Mine(model, arguments, train_dataset=ph.from_dict(pairs).batch(2))
    trainer.train()
    output = trainer.predict(ph.from_dict(pairs).batch(2))
    whole = model(**ph.Loader(ph.from_dict(pairs).batch(3))[0]).loss
    assert output.metrics["test_loss"] == pytest.approx(whole.item(), abs=1e-5)
    assert len(output.predictions) == 3


def test_a_step_without_labels_has_a_loss_of_zero(tmp_path):
    run = fit(tmp_path, data=documents([1] * 8).pack(4).batch(1), max_steps=1)
    assert [each["loss"] for each in run["notes"]] == [0, 0]


def test_other_data_is_handled_as_by_transformers_own_trainer(tmp_path):
    import transformers

    rows = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(9)]
    ours = trainer_for(tmp_path, llama(), rows, per_device_train_batch_size=2)
    ours.train()
    theirs = transformers.Trainer(llama(), copy.copy(ours.args), train_dataset=rows)
    theirs.train()
    assert torch.equal(stacks.weights(ours.model), stacks.weights(theirs.model))
    assert ours.evaluate(rows)["eval_loss"] == theirs.evaluate(rows)["eval_loss"]


def test_settings_that_would_change_the_batches_are_refused(tmp_path):
    with pytest.raises(ph.PipelineError, match=r"End it with \.batch\(8\)"):
        fit(tmp_path, data=documents([3, 4]).pack(8))
    with pytest.raises(ph.PipelineError, match="auto_find_batch_size"):
        fit(tmp_path, auto_find_batch_size=True)
    with pytest.raises(ph.PipelineError, match="accumulate=3, but the trainer takes 2"):
        fit(tmp_path, data=ph.Loader(stacks.training(), accumulate=3))
    trainer = trainer_for(tmp_path, llama(), stacks.training())
    trainer.args._n_gpu = 2
    with pytest.raises(ph.PipelineError, match="torchrun"):
        trainer.train()


if __name__ == "__main__":
    main(sys.argv[1])
