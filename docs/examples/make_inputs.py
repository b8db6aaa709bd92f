"""Writes a random float weight, stored [N, K] like a torch Linear's."""

import numpy as np

np.save("linear.npy", np.random.default_rng(0).normal(0, 0.05, (72, 96)).astype(np.float32))
