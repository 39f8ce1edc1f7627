"""Timing contenders in turn, in one process, so that noise falls on all of them alike."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil


@dataclass
class Contender:
    """``run`` does the work and returns how much it did. ``prepare`` runs before it, untimed."""

    name: str
    run: Callable[[], float]
    setting: str = ""
    prepare: Callable[[], object] = lambda: None
    chosen: bool = False
    rates: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    cpu: float = 0.0
    """The CPU seconds of the latest run for each unit of work, with its finished child processes."""

    def measure(self):
        self.prepare()
        gc.collect()
        cpu, began = sum(os.times()[:4]), time.perf_counter()
        amount = self.run()
        self.seconds.append(time.perf_counter() - began)
        self.cpu = (sum(os.times()[:4]) - cpu) / amount
        self.rates.append(amount / self.seconds[-1])


def race(title, unit, contenders, rounds):
    """Print and return the median rate for each name, at the best of its settings.

    A first round warms everything up and picks the settings, and is not counted.
    """
    print(f"\n{title}")
    for contender in contenders:
        contender.measure()
    best = {}
    for name in dict.fromkeys(contender.name for contender in contenders):
        settings = [contender for contender in contenders if contender.name == name]
        # The first to run has paid for the imports, so those that are close run again.
        fastest = max(contender.rates[0] for contender in settings)
        for index, contender in enumerate(settings):
            if len(settings) > 1 and (index == 0 or contender.rates[0] > 0.7 * fastest):
                contender.measure()
        best[name] = max(settings, key=lambda contender: max(contender.rates))
        best[name].chosen, best[name].rates, best[name].seconds = True, [], []
    for _ in range(rounds):
        for contender in best.values():
            contender.measure()

    medians = {name: statistics.median(contender.rates) for name, contender in best.items()}
    for name, contender in best.items():
        spread = (max(contender.rates) - min(contender.rates)) / medians[name] / 2
        print(
            f"  {name:36}{medians[name]:15,.0f} {unit}/s ±{spread:<4.0%}"
            f"{statistics.median(contender.seconds):8.3f} s  {contender.setting}"
        )
    return medians


def bar(what, value, *, least=None, most=None, form="{:.2f}×"):
    """Print a figure, and whether it meets its bar if it has one."""
    verdict = ""
    if least is not None:
        verdict = f"at least {form.format(least)}: {'met' if value >= least else 'MISSED'}"
    if most is not None:
        verdict = f"at most {form.format(most)}: {'met' if value <= most else 'MISSED'}"
    print(f"  > {what:50}{form.format(value):>10}  {verdict}")


def count_batches(batches):
    return sum(1 for _ in batches)


def count_rows(loader, epochs):
    """Run a loader of (inputs, labels) batches for some epochs, close it, and count its rows."""
    rows = sum(len(labels) for _ in range(epochs) for _, labels in loader)
    getattr(loader, "close", lambda: None)()
    return rows


def private_bytes(process):
    """Resident memory that no file backs."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def watched(command):
    """Run a command, and return the peak of its private memory."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, private_bytes(process))
        time.sleep(0.01)
    assert process.returncode == 0
    return peak


def in_a_process(module, *arguments):
    """Run a module that prints a line when it is warm, and then JSON.

    Returns that, and the most private memory that it added after the line.
    """
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        peak = before = private_bytes(process)
        process.stdin.close()
        while process.poll() is None:
            peak = max(peak, private_bytes(process))
            time.sleep(0.01)
        assert process.returncode == 0
        return json.loads(process.stdout.read()), peak - before


def when_told(work):
    """The other side of ``in_a_process``: do some work, and print its result and its seconds."""
    gc.collect()
    print(flush=True)
    sys.stdin.read()
    began, result = time.perf_counter(), work()
    print(json.dumps([result, time.perf_counter() - began]))
