# Procedure A2 of "ResNet strikes back" (Wightman, Touvron and Jegou, 2021). We have not reproduced its result.
# The paper's global batch is 2,048, at which BASE_LR gives its peak rate of 5e-3.
COMPILE: auto
MODEL:
  TYPE: timm
  NAME: resnet50_a2
  DROP_PATH_RATE: 0.05
  LABEL_SMOOTHING: 0
  TIMM: {NAME: resnet50}
DATA: {BATCH_SIZE: 256, NUM_WORKERS: auto}
AUG: {AUTO_AUGMENT: rand-m7-mstd0.5-inc1, REPEATS: 3, MIXUP: 0.1, CUTMIX: 1.0, REPROB: 0}
TRAIN:
  EPOCHS: 300
  WARMUP_EPOCHS: 5
  BASE_LR: 1.25e-3
  MIN_LR: 2.5e-7
  WEIGHT_DECAY: 0.02
  CLIP_GRAD: 0
  LOSS: bce
  BCE_TARGET_THRESHOLD: 0.2
  OPTIMIZER: {NAME: lamb, EPS: 1e-6}  # LAMB's own epsilon. Most of the gradients are smaller, so it matters.
  SYNC_BN: true  # An image's repeated views lie on one rank, which so has only a third as many distinct images.
TEST: {CROP_PCT: 0.95}
