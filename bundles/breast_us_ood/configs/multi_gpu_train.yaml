# An overlay for `torchrun -m monai.bundle run training`. The processes divide each batch among them, so the
# steps and the learning rate stay as they are.

processes: $ignite.distributed.get_world_size()
train#preprocessing#transforms#0#batch_size: $max(@batch_size // @processes, 2)  # mixing needs a pair
