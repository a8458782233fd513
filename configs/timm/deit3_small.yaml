# ViT-S as in "DeiT III" (Touvron, Cord and Jegou, 2022), with the rate and decay of the authors' published command.
# We have not reproduced its result. Their global batch is 2,048, at which BASE_LR gives their peak rate of 4e-3.
COMPILE: auto
MODEL:
  TYPE: timm
  NAME: deit3_small
  DROP_PATH_RATE: 0.05
  DROP_PATH_UNIFORM: true
  LABEL_SMOOTHING: 0
  TIMM: {NAME: deit3_small_patch16_224, ARGS: {init_values: 1e-4}}
DATA: {BATCH_SIZE: 256, NUM_WORKERS: auto}
AUG: {AUTO_AUGMENT: 3a, COLOR_JITTER: 0.3, REPEATS: 3, MIXUP: 0.8, CUTMIX: 1.0, REPROB: 0}
TRAIN:
  EPOCHS: 800
  WARMUP_EPOCHS: 5
  BASE_LR: 1e-3
  WARMUP_LR: 2.5e-7
  MIN_LR: 2.5e-6
  WEIGHT_DECAY: 0.05
  CLIP_GRAD: 0  # LAMB itself clips the norm to 1.
  LOSS: bce
  BCE_TARGET_THRESHOLD: 0
  OPTIMIZER: {NAME: lamb}
TEST: {CROP_PCT: 1}
