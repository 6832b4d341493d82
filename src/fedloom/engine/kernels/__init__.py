"""Vector kernels for matrix products and convolutions, specialised per shape."""
