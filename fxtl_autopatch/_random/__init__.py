"""Keeps the random numbers of threads apart, by the rules in docs/random-numbers.md.

A stream is one sequence of random numbers on one device. (It has nothing to do with CUDA's.)

- `devices.py` has the streams, and puts one at a time into each of torch's generators, under a lock
  from `draw_lock.py`.
- `lookup.py` says which stream a thread draws from.
- `access.py` is where every draw, read and seed arrives. `kernels.py` sends the draws there, and
  `scripts.py` says whose draws those of a TorchScript branch are. `aot_models.py` keeps those
  kernels from deadlocking the callers of an AOTInductor model.
- `marks.py` and `tapes.py` let a thread repeat its own draws: after a restore, and in a recompute.
- `turns.py` hands a job's streams on when it ends.
"""
