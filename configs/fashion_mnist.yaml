# A small NaFlex ViT on Fashion-MNIST as image files (scripts/fashion_mnist.py writes them). Minutes on two cores.
PRINT_FREQ: 100

MODEL:
  TYPE: naflexvit
  NAME: naflexvit_fashion
  DROP_PATH_RATE: 0
  NAFLEXVIT: {PATCH_SIZE: 7, EMBED_DIM: 64, DEPTH: 4, NUM_HEADS: 4, POS_GRID: [4, 4]}

DATA:
  IMG_SIZE: 28
  IN_CHANS: 1
  MEAN_AND_STD_TYPE: inception
  BATCH_SIZE: 128
  NUM_WORKERS: 1
  NAFLEX: {ENABLED: true, PATCH_SIZE: 7, TRAIN_SEQ_LENS: [16], EVAL_SEQ_LEN: 16}

AUG:
  NO_AUG: true  # So short a run underfits, and augmentation would only slow it down.

TRAIN: {EPOCHS: 4, WARMUP_EPOCHS: 0.3, BASE_LR: 1e-2, LR_SCHEDULER: {WARMUP_PREFIX: true}}
