"""Every op in plain torch: right on any device, and the oracle for the kernels."""
