# Fine-tuning on your own class folders. MODEL.TIMM.NAME may be any timm model with pretrained weights.
BASE: timm/resnet18.yaml
TAG: finetune
DATA: {DATASET: folder, BATCH_SIZE: 32}
AUG: {SCALE: [0.35, 1], AUTO_AUGMENT: none, COLOR_JITTER: 0.2, MIXUP: 0, CUTMIX: 0, REPROB: 0}
MODEL: {HEAD_INIT: auto}
# At this batch of 32 on one GPU, the peak rate is 5e-4. It grows with the square root of the global batch, and is up
# to five times as high for a convolutional model with large weights.
TRAIN:
  EPOCHS: 10
  WARMUP_EPOCHS: 1
  BASE_LR: 8e-3
  LR_SCALING: sqrt
  LR_FOLLOWS_WEIGHTS: true
  HEAD_LR_SCALE: 5
  WEIGHT_DECAY: 0.01
  LAYER_LR_DECAY: 0.85
  ADAPT_BN: true
