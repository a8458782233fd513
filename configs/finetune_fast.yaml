# finetune.yaml for when time matters more than the last points of accuracy. docs/performance.md measures both.
BASE: finetune.yaml
TAG: finetune_fast
TRAIN:
  EPOCHS: 2
  WARMUP_EPOCHS: 0.2
  # The backward pass stops halfway. On flowers, that cost convolutional models no accuracy.
  # A ViT lost half a point, so for a ViT set FREEZE to [].
  FREEZE: first_half
