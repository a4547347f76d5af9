"""Train a batch of any size in the memory there is, with the update of the whole batch."""
