# An override file for `torchrun -m monai.bundle run training`. Every rank samples a full batch, so the steps
# per epoch and the curriculum's half-lives are divided by the number of ranks.

processes: $ignite.distributed.get_world_size()
train#trainer#steps_per_epoch: $-(-@steps_per_epoch // @processes)
crop#foreground_share#half_life: $@nodule_half_life / @processes
crop#hard_share#half_life: $@hard_half_life / @processes
train#mined_scan_count: $@mined_scans and max(@mined_scans, @processes)  # no process idles
