# The overlay that vit_naflex.yaml merges when it has no data: a small model on synthetic JPEGs.
TAG: demo
PRINT_FREQ: 20
COMPILE: false

MODEL:
  NAME: naflexvit_demo
  DROP_PATH_RATE: 0
  NAFLEXVIT: {EMBED_DIM: 64, DEPTH: 2, NUM_HEADS: 2, LAYER_SCALE: none, REG_TOKENS: 0, POS_GRID: [6, 6]}

DATA:
  DATASET: synthetic
  BATCH_SIZE: 16
  NUM_WORKERS: 1
  NAFLEX: {TRAIN_SEQ_LENS: [16, 24, 36], EVAL_SEQ_LEN: 36}

AUG:
  SCALE: [0.5, 1]
  CROP_FOLLOWS_ASPECT: true
  AUTO_AUGMENT: none  # Colour is half of the label, and RandAugment inverts it.
  COLOR_JITTER: 0.2
  MIXUP_PROB: 0.5

TRAIN: {EPOCHS: 5, WARMUP_EPOCHS: 1, BASE_LR: 3e-2, SAVE_STEPS: 0}
