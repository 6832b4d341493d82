"""What happens to an update on its way, for any algorithm.

The order is: train, fault, top-k, clip, quantise or mask, upload, aggregate, noise, the server's own step.
`outbound.py` is the client's half, `inbound.py` the server's, and `combinations.py` says what may be
combined.
"""
