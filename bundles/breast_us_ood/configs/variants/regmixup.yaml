# RegMixup (Pinto et al. 2022): the baseline, with a mixup term added.
states: [plain+mixed]
mix_alpha: 10
balanced: false
hypersphere_weight: 0
scorer: msp
scene_check: false
