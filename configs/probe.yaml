# For `probe` and `audit`: DINOv2-small, whose frozen features suit most photos. At its own 518 pixels, it would take
# ten times as long.
TAG: probe
MODEL:
  TYPE: timm
  NAME: dinov2
  DROP_PATH_RATE: 0
  TIMM: {NAME: vit_small_patch14_dinov2.lvd142m, PRETRAINED: true}
DATA: {DATASET: folder, IMG_SIZE: 168, BATCH_SIZE: 32}
