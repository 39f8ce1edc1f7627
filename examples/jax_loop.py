"""Train a model of byte pairs in JAX, with no PyTorch installed.

python examples/jax_loop.py
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp

import packhorse as ph


def loss_of(table, ids, labels):
    scores = jax.nn.log_softmax(table[ids[:, :-1]])
    learned = labels[:, 1:] >= 0
    picked = jnp.take_along_axis(scores, ids[:, 1:, None], axis=2)[..., 0]
    return -(picked * learned).sum() / learned.sum().clip(min=1)


@jax.jit
def step(table, ids, labels):
    loss, gradient = jax.value_and_grad(loss_of)(table, ids, labels)
    return table - 50 * gradient, loss


docs = ph.read(Path(json.__file__).parent, rows="paragraph").tokenize("bytes")
loader = ph.Loader(
    docs.shuffle(seed=0).pack(128).batch(8, drop_last=True),  # One shape, so one compilation.
    tensors="numpy",
    rank=jax.process_index(),
    world_size=jax.process_count(),
)
table, losses = jnp.zeros((docs.vocab_size, docs.vocab_size)), []
for batch in loader.take(100):
    table, loss = step(table, batch["input_ids"], batch["labels"])
    losses.append(float(loss))
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps.")
