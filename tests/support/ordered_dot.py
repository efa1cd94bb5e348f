"""A `tl.dot` for Triton's interpreter that gives a row the same bits in a tile of any shape.

The interpreter's own calls NumPy's matmul, whose order of addition depends on the shapes.
"""

import numpy


def use_ordered_dot(monkeypatch):
    """Makes the interpreter add up each dot product in the order of its inputs."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(self, left, right, accumulator, input_precision, max_num_imprecise_acc):
        sums = accumulator.data.copy()
        columns = numpy.moveaxis(left.data.astype(sums.dtype), -1, 0)
        rows = numpy.moveaxis(right.data.astype(sums.dtype), -2, 0)
        for column, row in zip(columns, rows, strict=True):
            sums += column[..., :, None] * row[..., None, :]
        return TensorHandle(sums, accumulator.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_dot)
