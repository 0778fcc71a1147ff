"""The CASED sampler, and the patches, loss and validation around it."""
