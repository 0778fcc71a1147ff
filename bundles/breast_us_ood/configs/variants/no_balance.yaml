# Without the log-prior on the logits.
balanced: false
