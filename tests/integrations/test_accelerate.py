import sys

import pytest
import torch
from integrations import stacks

from packhorse.integrations.accelerate import prepare, prepare_evaluation

pytestmark = pytest.mark.slow
SAVED = {"middle": 16, "end": stacks.STEPS}


def fit(folder, resume=None, accumulate=stacks.ACCUMULATE):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
    model = stacks.Bigram()
    optimizer = torch.optim.SGD(model.parameters(), lr=stacks.RATE)
    rounds = prepare(accelerator, stacks.training())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    model, optimizer, rounds, scheduler = accelerator.prepare(model, optimizer, rounds, scheduler)
    if resume:
        accelerator.load_state(f"{folder}/{resume}")
    notes = []
    for _ in range(rounds.round, stacks.ROUNDS):
        for batch in rounds:
            with accelerator.accumulate(model):
                loss = stacks.weighted_loss(model, batch, rounds.world_size * accumulate)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            notes.append(stacks.note(batch, loss))
            for name, done in SAVED.items():
                if not resume and done == len(notes):
                    accelerator.save_state(f"{folder}/{name}")
    gathered = {}
    for name, data in stacks.held_out().items():
        evaluation = prepare_evaluation(accelerator, data)
        gathered[name] = torch.cat([evaluation.gather(b, b["input_ids"]) for b in evaluation])
    scheduled = scheduler.scheduler.last_epoch
    return {"notes": notes, "weights": stacks.weights(model), "scheduled": scheduled} | gathered


def test_accelerate(tmp_path):
    ranks = stacks.run_ranks(__file__, tmp_path)
    stacks.check_stack(ranks, stacks.Bigram(), SAVED)
    alone = fit(tmp_path, "middle", 2 * stacks.ACCUMULATE)
    stacks.check_goes_on_alone(ranks, SAVED["middle"], alone)
    for run in (alone, *(run for rank in ranks for run in rank.values())):
        assert run["scheduled"] == stacks.ROUNDS * stacks.STEPS // stacks.ACCUMULATE
        assert sorted(run["uneven"][run["uneven"] > 0]) == [*range(1, sum(stacks.LENGTHS[:15]) + 1)]
        assert torch.equal(run["uneven"], alone["uneven"])
        assert torch.equal(run["filler"], alone["uneven"])


def test_the_optimiser_steps_with_the_loader_after_a_change_of_accumulation(tmp_path):
    from accelerate import Accelerator

    def steps(accumulate):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate)
        rounds = prepare(accelerator, stacks.training())
        if accumulate == 3:
            accelerator.load_state(tmp_path)
        for _, batch in zip(range(4), rounds, strict=False):
            with accelerator.accumulate():
                assert accelerator.sync_gradients == ((batch.step + 1) % accumulate == 0)
        accelerator.save_state(tmp_path)

    steps(2)
    steps(3)


if __name__ == "__main__":
    runs = {name or "straight": fit(sys.argv[1], name) for name in [None, *SAVED]}
    stacks.save(sys.argv[1], torch.distributed.get_rank(), runs)
