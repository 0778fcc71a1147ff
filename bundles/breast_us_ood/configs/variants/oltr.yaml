# OLTR (Liu et al. 2019) in one stage: class-balanced sampling, a meta-embedding and a large-margin loss.
# Its modulated attention is omitted.
states: [varied]
balanced: false
hypersphere_weight: 0
scorer: msp
scene_check: false

network_def#meta_embedding: true
training_loss#loss:
  _target_: monai_apps.breast.training.baselines.CentroidLoss
  classification_loss: "@loss"
  network: "@network"
train#preprocessing#transforms#0#probabilities:
  _target_: monai_apps.breast.training.baselines.compute_class_balanced_probabilities
  labels: $@data.labels[@rows]
