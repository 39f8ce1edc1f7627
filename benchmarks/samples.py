"""Datasets that every contender is given. This module does not import torch."""

import time

import numpy as np


class Samples:
    """32 features and a label, after a pure-Python loop of ``work`` turns and a sleep."""

    def __init__(self, rows, work=0, sleep=0.0):
        self.features = np.random.default_rng(0).random((rows, 32), np.float32)
        self.work, self.sleep = work, sleep

    def __len__(self):
        return len(self.features)

    def __getitem__(self, row):
        total = row
        for turn in range(self.work):
            total += turn * turn
        if self.sleep:
            time.sleep(self.sleep)
        return self.features[row], total % 10
