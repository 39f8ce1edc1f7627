import importlib
import os

import pytest
import torch
from helpers import documents, numbers
from integrations import stacks

import packhorse as ph
from packhorse.integrations import Rounds

pytestmark = pytest.mark.slow


@pytest.fixture
def runs():
    before = dict(os.environ)
    yield importlib.import_module("integrations.lightning_runs")
    os.environ.clear()
    os.environ.update(before)


def documents_of(run):
    return [each["documents"] for each in run["notes"]]


def first_batches(steps):
    loader = ph.Loader(stacks.training(), accumulate=stacks.ACCUMULATE, epoch=0)
    return [stacks.documents_in(batch) for batch in loader.take(steps)]


def test_the_trainer_and_fabric_on_two_ranks(runs, tmp_path):
    ranks = stacks.run_ranks(runs.__file__, tmp_path, launch=False)
    loss = stacks.held_out_loss(stacks.check_stack(ranks, stacks.Bigram(), runs.SAVED))
    stacks.check_every_token_once([rank["limited"]["notes"] for rank in ranks])
    # Lightning keeps its count of batches in the epoch, so the run is bounded by its steps.
    options = {"accumulate_grad_batches": 4, "max_steps": 18, "max_epochs": -1}
    alone = runs.fit(tmp_path, "batch-14", **options)
    stacks.check_goes_on_alone(ranks, 14, alone)
    for run in (rank["straight"] for rank in ranks):
        assert run["scores"] == pytest.approx([loss, loss], abs=1e-4)

    for rank in (rank["scored"] for rank in ranks):
        assert rank["scores"] == [{"rows": 3, "mean": 2, "least": 1}] * 2
    for kind, rows in enumerate((3, 30)):
        placed = sorted(pair for rank in ranks for pair in rank["scored"]["placed"][kind])
        assert placed == [(row, row + 1) for row in range(rows)]

    assert [rank["peers"] for rank in ranks] == [first_batches(4)] * 2

    ranks = [rank["fabric"] for rank in ranks]
    stacks.check_stack(ranks, stacks.Bigram(), runs.FABRIC_SAVED)
    alone = runs.fit_fabric(tmp_path, "fabric-16", devices=1, accumulate=4)
    stacks.check_goes_on_alone(ranks, 16, alone)
    assert len(alone["ids"]) == 7
    assert all(torch.equal(rank["straight"]["ids"], alone["ids"]) for rank in ranks)


def test_predictions_over_buckets_come_in_the_order_of_the_data(runs):
    assert [row for batch in runs.scored()["predicted"] for row in batch] == list(range(1, 31))


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 4},
        {"limit_train_batches": 4, "limit_val_batches": 0},
        {"limit_train_batches": 0.25, "val_check_interval": 2, "max_epochs": 2},
        {"limit_train_batches": 4, "max_steps": 6, "max_epochs": -1},
        {"limit_train_batches": 4, "max_steps": 6, "max_epochs": -1, "limit_val_batches": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("module", ["Module", "Unhurried"])
def test_every_kind_of_checkpoint_resumes_exactly(runs, tmp_path, options, module):
    options = options | {"module": getattr(runs, module)}
    straight = runs.fit(tmp_path, **options)
    assert documents_of(straight) == first_batches(12)
    saved = [path.name for path in tmp_path.iterdir() if not path.name.endswith("-12")]
    assert {"batch-2", "batch-4"} < set(saved)
    for name in saved:
        resumed, done = runs.fit(tmp_path, name, **options), int(name.partition("-")[2])
        assert documents_of(resumed) == documents_of(straight)[done:], name
        assert torch.equal(resumed["weights"], straight["weights"]), name


def test_a_stream_resumes(runs, tmp_path):
    def data():
        stream = documents(stacks.LENGTHS).stream(shards=2).shuffle(buffer=5)
        return runs.DataModule(stream.pack(16).batch(2), steps=6)

    straight = runs.fit(tmp_path, data=data())["notes"]
    assert (len(straight), straight[-1]["epoch"]) == (18, 1)
    for name, done in {"batch-4": 4, "epoch-12": 12}.items():
        assert runs.fit(tmp_path, name, data())["notes"] == straight[done:]


def test_model_checkpoint_s_own_files_resume(runs, tmp_path):
    options = {"enable_checkpointing": True, "default_root_dir": tmp_path, "callbacks": []}
    runs.fit(tmp_path, max_epochs=1, **options)
    resumed = runs.fit(tmp_path, "checkpoints/epoch=0-step=12.ckpt", max_epochs=2)
    assert documents_of(resumed) == first_batches(48)[24:]


@pytest.mark.parametrize("rebuilder", ["precision", "wrapper"])
def test_a_batch_keeps_its_attributes_when_it_is_rebuilt(runs, tmp_path, rebuilder):
    options = (
        {"precision": "64-true"} if rebuilder == "precision" else {"strategy": runs.Scattering()}
    )
    # Of a stream, Lightning reads one batch ahead.
    data = runs.DataModule(stacks.training(), documents([9] * 3).stream().pack(16).batch(1))
    run = runs.fit(tmp_path, data=data, max_epochs=2, callbacks=[], **options)
    assert [each["epoch"] for each in run["notes"]] == [0] * 24 + [1] * 24
    assert documents_of(run) == first_batches(48)
    assert run["checked"] == [[0], [1]] + [[0], [1], [2]] * 2


def test_tuning_and_testing_do_not_move_the_training_data(runs, tmp_path):
    from lightning.pytorch.tuner import Tuner

    rows, module = documents([9] * 3).pack(16).batch(2), runs.Unhurried()
    data = runs.DataModule(stacks.training(), test=rows, predict=rows, steps=4)
    trainer = runs.trainer_for(max_epochs=2, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(module, datamodule=data, num_training=3, update_attr=False)
    module.notes.clear()
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint(tmp_path / "early")
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, datamodule=data)
    trainer.test(module, datamodule=data, ckpt_path=tmp_path / "early", verbose=False)
    assert module.checked == trainer.predict(module, datamodule=data) == [[0, 1], [2]]
    assert documents_of(vars(module)) == first_batches(12)
    assert data.train_dataloader().loader.step == 12


def test_a_checkpoint_without_the_state_is_refused(runs, tmp_path):
    options = {"limit_train_batches": 2, "max_epochs": 2}
    runs.fit(tmp_path, **options)
    saved = torch.load(tmp_path / "epoch-2")
    del saved["DataModule"]
    torch.save(saved, tmp_path / "bare")
    with pytest.raises(ph.StateError, match="no state of this DataModule.*resume=False"):
        runs.fit(tmp_path, "bare", **options)
    for name in ("bare", "epoch-2"):
        anew = runs.fit(tmp_path, name, runs.DataModule(stacks.training(), resume=False), **options)
        assert documents_of(anew) == first_batches(2)


def test_mistakes_get_a_clear_word(runs, tmp_path):
    with pytest.raises(ph.NoLengthError, match="steps="):
        runs.fit(tmp_path, data=runs.DataModule(documents([3]).stream().pack(4).batch(1)))
    with pytest.raises(ph.PipelineError, match="no multiple of accumulate_grad_batches=2"):
        runs.fit(tmp_path, limit_train_batches=3, max_epochs=1)
    with pytest.raises(ph.PipelineError, match=r"overfit_batches .* \.take"):
        runs.fit(tmp_path, overfit_batches=2)
    with pytest.raises(ph.PipelineError, match="DataModule"):
        runs.trainer_for().fit(runs.Module(), Rounds(stacks.training()))
    with pytest.raises(ph.PipelineError, match="Pass test="):
        runs.trainer_for().test(runs.Module(), datamodule=runs.DataModule(stacks.training()))


def test_a_bare_loader_is_told_where_to_go(runs):
    loader = ph.Loader(stacks.training(), epoch=0)
    with pytest.warns(ph.PackhorseWarning, match="lightning.DataModule"):
        runs.trainer_for(accumulate_grad_batches=1, max_steps=1).fit(runs.Unhurried(), loader)
    with pytest.raises(ph.PipelineError, match="transformers.Trainer"):
        next(iter(torch.utils.data.DataLoader(loader, 2)))


def counting(runs, fail_at=None):
    class Counting(runs.lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            if len(self.seen) == fail_at:
                raise KeyError("planted")
            self.seen.append((batch.epoch, int(batch["x"])))
            return self.weight * batch["x"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Counting()


def test_the_batch_of_a_step_that_failed_comes_again(runs, tmp_path):
    saving = runs.lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_on_exception=True)
    options = {"max_epochs": 1, "accumulate_grad_batches": 1, "enable_checkpointing": True}
    with pytest.raises(KeyError):
        runs.trainer_for(callbacks=[saving], **options).fit(
            counting(runs, 3), runs.DataModule(numbers(6).batch(1))
        )
    options["enable_checkpointing"], (saved,) = False, tmp_path.glob("*.ckpt")
    trainer, module = runs.trainer_for(**options), counting(runs)
    trainer.fit(module, runs.DataModule(numbers(6).batch(1)), ckpt_path=saved)
    assert module.seen == [(0, 3), (0, 4), (0, 5)]


def test_data_that_is_set_anew_is_served_and_the_same_data_goes_on(runs):
    class Changing(runs.DataModule):
        def train_dataloader(self):
            self.train = numbers(2 if self.trainer.current_epoch < 2 else 1).batch(1)
            return super().train_dataloader()

    options = {"accumulate_grad_batches": 1, "reload_dataloaders_every_n_epochs": 1}
    runs.trainer_for(max_epochs=3, **options).fit(module := counting(runs), Changing())
    assert module.seen == [(0, 0), (0, 1), (1, 0), (1, 1), (0, 0)]
