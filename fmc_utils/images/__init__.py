"""Image input and output, and geometric and photometric operations on tensors."""
