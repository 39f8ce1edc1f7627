"""The Lightning side of its tests, apart from them since importing Lightning takes seconds."""

import sys

import lightning
import torch
import torchmetrics
from integrations import stacks
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.strategies import SingleDeviceStrategy

import packhorse as ph
from packhorse.integrations.lightning import DataModule, setup, setup_evaluation

SAVED = {"batch-16": 16, "batch-12": 12, "epoch-12": 12, "epoch-24": 24}
FABRIC_SAVED = {"fabric-16": 16, "fabric-12": 12}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.notes, self.checked = stacks.Bigram(), [], []
        self.means = torch.nn.ModuleList(torchmetrics.MeanMetric() for _ in range(2))

    def training_step(self, batch, batch_idx):
        batches = self.trainer.world_size * self.trainer.accumulate_grad_batches
        loss = stacks.weighted_loss(self.model, batch, batches)
        self.notes.append(stacks.note(batch, loss) | {"at": (self.current_epoch, batch_idx)})
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.checked.append(batch.rows.tolist())
        mean = self.means[dataloader_idx]
        mean.update(self.model(**batch)["loss"], (batch["labels"] != -100).sum())
        self.log("loss", mean, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch):
        return batch.rows.tolist()

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0  # It asks for the loader early.
        return torch.optim.SGD(self.parameters(), lr=stacks.RATE)


class Unhurried(Module):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=stacks.RATE)


class Saving(lightning.Callback):
    """A checkpoint from each hook that ModelCheckpoint saves in."""

    def __init__(self, folder):
        self.folder = folder

    def save(self, trainer, module, kind):
        if len(module.notes) % trainer.accumulate_grad_batches == 0 and not trainer.sanity_checking:
            trainer.save_checkpoint(f"{self.folder}/{kind}-{len(module.notes)}")

    def on_train_batch_end(self, trainer, module, *_):
        self.save(trainer, module, "batch")

    def on_validation_end(self, trainer, module):
        self.save(trainer, module, "validation")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "epoch")


class Scattering(SingleDeviceStrategy):
    """On the CPU, what DistributedDataParallel does to a step's arguments on a GPU."""

    class Wrapper(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, *args):
            (args,), _ = torch.distributed.utils._to_kwargs(args, {}, torch.device("cpu"), False)
            return self.module(*args)

    def setup(self, trainer):
        self.model = self.Wrapper(self.model)
        super().setup(trainer)


def trainer_for(**options):
    usual = {
        "accelerator": "cpu",
        "max_epochs": stacks.ROUNDS,
        "accumulate_grad_batches": stacks.ACCUMULATE,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(**usual | options)


def fit(folder, resume=None, data=None, module=Unhurried, **options):
    trainer = trainer_for(**{"callbacks": [] if resume else [Saving(folder)]} | options)
    module = module()
    data = data or DataModule(stacks.training(), list(stacks.held_out().values()))
    trainer.fit(
        module, datamodule=data, ckpt_path=resume and f"{folder}/{resume}", weights_only=True
    )
    scores = [value.item() for value in trainer.callback_metrics.values()]
    weights = stacks.weights(module.model)
    return {"notes": module.notes, "weights": weights, "scores": scores, "checked": module.checked}


def fit_fabric(folder, resume=None, devices=2, accumulate=stacks.ACCUMULATE):
    fabric = lightning.Fabric(accelerator="cpu", devices=devices)
    fabric.launch()
    model = stacks.Bigram()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=stacks.RATE))
    rounds = setup(fabric, stacks.training(), accumulate=accumulate)
    state, notes = {"model": model, "optimizer": optimizer, "data": rounds}, []
    if resume:
        fabric.load(f"{folder}/{resume}", state, weights_only=True)
    while rounds.round < stacks.ROUNDS:
        for batch in rounds:
            loss = stacks.weighted_loss(model, batch, rounds.world_size)
            fabric.backward(loss)
            notes.append(stacks.note(batch, loss))
            if (batch.step + 1) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            if not resume and len(notes) in FABRIC_SAVED.values():
                fabric.save(f"{folder}/fabric-{len(notes)}", state)
    evaluation = setup_evaluation(fabric, stacks.held_out()["filler"])
    ids = torch.cat([evaluation.gather(batch, batch["input_ids"]) for batch in evaluation])
    return {"notes": notes, "weights": stacks.weights(model), "ids": ids}


class Scoring(lightning.LightningModule):
    """It takes no care of fillers."""

    def __init__(self):
        super().__init__()
        self.rows = torchmetrics.SumMetric()

    def test_step(self, batch):
        first = batch["input_ids"][:, 0].float()
        self.rows.update(len(first))
        self.log("rows", self.rows)
        self.log_dict({"mean": first.mean()}, sync_dist=True)
        self.log("least", first.sum(), reduce_fx="min", sync_dist=True)

    def predict_step(self, batch):
        return batch["input_ids"][:, 0].tolist()


class Placing(lightning.pytorch.callbacks.BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        pairs = zip(batch_indices[0], predictions, strict=True)
        self.placed = [pair for both in pairs for pair in zip(*both, strict=True)]


def scored(**options):
    """Scores and predictions of three rows, and predictions of buckets. Row n begins with n + 1."""
    docs = ph.from_tokens([[row + 1] * (1 + row * 7 % 23) for row in range(30)])
    padded, stacked = docs.take(3).batch(1), torch.utils.data.default_collate
    found, writer = {"scores": [], "placed": []}, Placing("epoch")
    trainer = trainer_for(callbacks=[writer], **options)
    for data in (padded, docs.take(3).batch(1, collate=stacked)):
        found["scores"] += trainer.test(Scoring(), DataModule(test=data), verbose=False)
    for data in (padded, docs.bucket(max_tokens=60)):
        found["predicted"] = trainer.predict(Scoring(), DataModule(predict=data))
        found["placed"].append(writer.placed)
    return found


def batches_of_peers():
    strategy = ModelParallelStrategy(lambda m, _: m, data_parallel_size=1, tensor_parallel_size=2)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    return [stacks.documents_in(batch) for batch in setup(fabric, stacks.training(), steps=4)]


if __name__ == "__main__":
    folder = sys.argv[1]
    two = {"devices": 2, "strategy": "ddp"}
    runs = {name or "straight": fit(folder, name, **two) for name in [None, *SAVED]}
    runs["limited"] = fit(folder, callbacks=[], limit_train_batches=4, max_epochs=9, **two)
    runs["scored"] = scored(**two)
    runs["fabric"] = {
        name or "straight": fit_fabric(folder, name) for name in [None, *FABRIC_SAVED]
    }
    runs["peers"] = batches_of_peers()
    stacks.save(folder, torch.distributed.get_rank(), runs)
