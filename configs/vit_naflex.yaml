# NaFlex ViT-S/16 on ImageNet-1k, with the DeiT/Swin recipe: 300 epochs of AdamW, RandAugment, Mixup and erasing.
# Meant for 8 GPUs. We have not trained it to the end, so it comes with no accuracy figure.
DEMO: demo.yaml
COMPILE: auto

MODEL:
  TYPE: naflexvit
  NAME: naflexvit_small_patch16
  DROP_PATH_RATE: 0.1
  NAFLEXVIT:
    PATCH_SIZE: 16
    EMBED_DIM: 384
    DEPTH: 12
    NUM_HEADS: 6
    LAYER_SCALE: 1e-5
    REG_TOKENS: 4

DATA:
  BATCH_SIZE: 64  # At 576 patches; 144 images at 256 and 288 at 128.
  NUM_WORKERS: auto
  NAFLEX:
    ENABLED: true
    FILL: true
    PATCH_SIZE: 16
    TRAIN_SEQ_LENS: [128, 256, 576]
    EVAL_SEQ_LEN: 576

TRAIN:
  EPOCHS: 300
  WARMUP_EPOCHS: 20
  BASE_LR: 1e-3  # The average step holds 2.6 times the batch above, which the scaling rule does not count.
  WEIGHT_DECAY: 0.05
  SAVE_STEPS: 500
