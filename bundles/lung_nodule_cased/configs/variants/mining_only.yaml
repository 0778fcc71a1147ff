# Hard negatives with a fixed share of nodule patches: the curriculum's floor, from the first step.
nodule_share_start: "@nodule_share_floor"
