# finetune.yaml for when time matters more than the last points of accuracy. docs/performance.md measures both.
BASE: finetune.yaml
TAG: finetune_fast
TRAIN:
  EPOCHS: 2
  WARMUP_EPOCHS: 0.2
  # The backward pass stops halfway. That cost convolutional models no accuracy, but a ViT half a point: give it [].
  FREEZE: first_half
