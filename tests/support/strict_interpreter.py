"""Makes Triton's interpreter strict, as the pytest plugin `-p strict_interpreter`.

It runs a launch's programs in a shuffled order, and fills fresh memory and masked loads with NaN.
A test fails if a program reaches outside its arguments, or touches what another one writes.
"""

import itertools
import os
import random

os.environ["TRITON_INTERPRET"] = "1"

import numpy
import pytest
import torch
from triton.runtime import interpreter

# These follow addresses that they find in a table.
INDIRECT = ("_shrink_kernel", "_expand_kernel")


class Launch:
    """The accesses of one launch, each as its addresses and its program."""

    def __init__(self, name, arguments):
        self.name = name
        tensors = {key: getattr(value, "base", value) for key, value in arguments.items()}
        self.ranges = {key: extent(each) for key, each in tensors.items() if torch.is_tensor(each)}
        self.order = iter(())
        self.program = 0
        self.reads = []
        self.writes = []

    def note(self, accesses, pointers, mask):
        is_used = numpy.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[is_used].astype(numpy.int64).ravel()
        if len(addresses):
            accesses.append((addresses, self.program))
            low, high = int(addresses.min()), int(addresses.max())
            is_inside = any(low in each and high in each for each in self.ranges.values())
            assert is_inside or self.name in INDIRECT, f"{self.name} reaches out of bounds"

    def check_races(self):
        if not self.writes:
            return
        written, writers = flattened(self.writes)
        order = written.argsort(kind="stable")
        written, writers = written[order], writers[order]
        addresses, programs = flattened(self.reads + self.writes)
        first = numpy.searchsorted(written, addresses).clip(max=len(written) - 1)
        clashes = addresses[(written[first] == addresses) & (writers[first] != programs)]
        names = [
            key for key, each in self.ranges.items() if len(clashes) and int(clashes[0]) in each
        ]
        assert not len(clashes), f"the programs of {self.name} race for {names}"


def extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def flattened(accesses):
    programs = [numpy.full(len(addresses), program) for addresses, program in accesses]
    return numpy.concatenate([each for each, _ in accesses]), numpy.concatenate(programs)


@pytest.fixture(autouse=True)
def strict_interpreter(monkeypatch):
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    call, set_dim, set_index = executor.__call__, builder.set_grid_dim, builder.set_grid_idx
    load, store = builder.create_masked_load, builder.create_masked_store
    launch = None

    def checked_call(self, *args, **options):
        nonlocal launch
        launch = Launch(self.fn.__name__, dict(enumerate(args)) | options)
        call(self, *args, **options)
        launch.check_races()

    def shuffle(self, *grid):
        set_dim(self, *grid)
        programs = list(itertools.product(*map(range, grid)))
        random.Random(0).shuffle(programs)
        launch.order = enumerate(programs)

    def next_program(self, *_):
        launch.program, index = next(launch.order)
        set_index(self, *index)

    def checked_load(self, pointers, mask, other, *args, **options):
        launch.note(launch.reads, pointers, mask)
        if other is None:
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            poison = numpy.nan if numpy.issubdtype(dtype, numpy.floating) else 111
            values = numpy.full(pointers.data.shape, poison, dtype)
            other = interpreter.TensorHandle(values, pointers.get_element_ty())
        return load(self, pointers, mask, other, *args, **options)

    def checked_store(self, pointers, value, mask, *args, **options):
        launch.note(launch.writes, pointers, mask)
        return store(self, pointers, value, mask, *args, **options)

    monkeypatch.setattr(executor, "__call__", checked_call)
    monkeypatch.setattr(builder, "set_grid_dim", shuffle)
    monkeypatch.setattr(builder, "set_grid_idx", next_program)
    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills `torch.empty` with NaN
    yield
    torch.use_deterministic_algorithms(False)
