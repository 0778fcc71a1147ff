# PixMix (Hendrycks et al. 2022): the baseline, with images mixed with fractals. It needs a trained backbone.
states: [varied]
balanced: false
hypersphere_weight: 0
scorer: msp
scene_check: false

+train#preprocessing#transforms:
  - _target_: monai_apps.breast.training.baselines.RandPixMixd
