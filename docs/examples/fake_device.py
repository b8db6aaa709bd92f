"""Stands in for a card: lays a packed [K, N] weight out as NZ, once rightly and once wrongly.

Usage: python fake_device.py WEIGHT.bin K N. Both files that it writes are synthetic.
"""

import sys

import numpy as np

k, n = int(sys.argv[2]), int(sys.argv[3])
rows = np.fromfile(sys.argv[1], np.uint8).reshape(k, n // 2)
padded = np.pad(rows, ((0, -k % 16), (0, -(n // 2) % 16)))
fractals = padded.reshape(len(padded) // 16, 16, -1, 16)  # [K blocks, 16, N blocks, 16 bytes]

fractals.transpose(2, 0, 1, 3).tofile("good.bin")
fractals.transpose(0, 2, 1, 3).tofile("faulty.bin")
