# The paper's baseline: one branch, no augmentation, cross-entropy and max-softmax.
states: [plain]
balanced: false
hypersphere_weight: 0
scorer: msp
scene_check: false
