"""Packing made-up image-text samples under two budgets."""

import numpy as np

import packhorse as ph
from benchmarks.harness import Contender, bar, race

SAMPLES, LENGTH, RANKS, PACKS = 16384, 2048, 8, 4


def samples(seed):
    rng = np.random.default_rng(seed)
    images = rng.choice(5, SAMPLES, p=[0.25, 0.5, 0.15, 0.06, 0.04])
    return np.minimum(rng.lognormal(5.0, 0.8, SAMPLES).astype(int) + 64 * images, LENGTH), images


def least_loaded(lengths, images, most):
    """The longest first, each into the emptiest pack that has room, from as few as could do."""
    tokens, pictures = np.zeros((2, SAMPLES), int)
    packs = [[] for _ in range(-(-lengths.sum() // LENGTH))]
    for item in np.argsort(-lengths, kind="stable").tolist():
        used, held = tokens[: len(packs)], pictures[: len(packs)]
        fits = (used + lengths[item] <= LENGTH) & (held + images[item] <= most)
        pack = int(np.where(fits, used, LENGTH + 1).argmin()) if fits.any() else len(packs)
        packs += [[]] * (pack == len(packs))
        packs[pack] = [*packs[pack], item]
        tokens[pack] += lengths[item]
        pictures[pack] += images[item]
    return [packs[number] for number in np.random.default_rng(0).permutation(len(packs))]


def balanced(lengths, images, most):
    return ph.pack_lengths(lengths, LENGTH, images=images, max_images=most)


def busiest(costs, packs):
    """The busiest rank against the mean of its step, on average."""
    each = np.array([costs[pack].sum() for pack in packs])
    loads = each[: len(each) // (RANKS * PACKS) * RANKS * PACKS].reshape(-1, RANKS, PACKS).sum(2)
    return (loads.max(1) / loads.mean(1)).mean()


def run(options):
    drawn = list(map(samples, range(options.rounds)))
    for most in (18, 8):
        print(f"\n{SAMPLES:,} samples, {LENGTH:,} tokens and {most} images a pack")
        over, uneven = {}, {}
        for packer in (least_loaded, balanced):
            found = [(packer(*each, most), *each) for each in drawn]
            bounds = [max(n.sum() / LENGTH, i.sum() / most) for _, n, i in found]
            over[packer] = np.mean(
                [len(f[0]) / np.ceil(b) - 1 for f, b in zip(found, bounds, strict=True)]
            )
            uneven[packer] = np.mean([busiest(images, packs) for packs, _, images in found])
        allowed = 0.01 if most == 18 else over[least_loaded]
        bar("packs over the lower bound", over[balanced], most=allowed, form="{:.2%}")
        bar("the same for least-loaded-first", over[least_loaded], form="{:.2%}")
        bar(
            "the busiest rank's images",
            uneven[balanced],
            most=1.06 if most == 18 else None,
            form="{:.3f}×",
        )
        bar("the same for least-loaded-first", uneven[least_loaded], form="{:.3f}×")
    contenders = [
        Contender(name, lambda packer=packer: packer(*drawn[0], 18) and SAMPLES)
        for name, packer in {
            "Packhorse": balanced,
            "Least-loaded-first, in NumPy": least_loaded,
        }.items()
    ]
    rates = race("Packing them", "samples", contenders, options.rounds)
    bar("samples a second", rates["Packhorse"], least=1e6, form="{:,.0f}")

    print("\nThe busiest rank's cost of attention, for documents of log-normal length")
    lengths = np.minimum(np.random.default_rng(0).lognormal(5.6, 0.9, 50000).astype(int), LENGTH)
    shuffled = list(ph.pack_lengths(lengths, LENGTH))
    np.random.default_rng(0).shuffle(shuffled)
    bar("ffd", busiest(lengths**2, shuffled))
    bar("balanced", busiest(lengths**2, ph.pack_lengths(lengths, LENGTH, method="balanced")))
