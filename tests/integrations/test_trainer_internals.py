"""The private names of Transformers and Accelerate on which Packhorse would fail silently.

What is done with them is tested by training, in the other files here.
"""

import inspect

import pytest
import torch

from packhorse.integrations import accelerate_internals
from packhorse.integrations.transformers_internals import TrainerHooks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["_save_checkpoint", "_prepare_inputs", "_get_num_items_in_batch"])
def test_the_trainer_calls_each_private_method_that_is_overridden(name):
    from transformers import Trainer

    assert name in vars(TrainerHooks)
    assert f"self.{name}(" in inspect.getsource(inspect.getmodule(Trainer))


def test_accelerate_lists_and_marks_a_prepared_model():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    assert not accelerate_internals.is_prepared(model)
    accelerator.prepare(model)
    assert accelerate_internals.prepared_models(accelerator) == [model]
    assert accelerate_internals.is_prepared(model)
    accelerate_internals.forget_prepared(model)
    assert not accelerate_internals.is_prepared(model)


def test_accelerate_still_keeps_deepspeeds_mesh_in_its_state():
    from accelerate import Accelerator

    # DeepSpeed needs GPUs, so only the source can show it.
    assert "self.state.ds_device_mesh = " in inspect.getsource(inspect.getmodule(Accelerator))
