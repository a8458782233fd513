# NaFlex ViT-S in a fraction of the time of vit_small.yaml. Untried on ImageNet: its rate and length are first guesses.
# Muon and the decoded cache helped in our benchmarks.
BASE: vit_small.yaml
MODEL: {NAME: naflexvit_small_fast}
DATA:
  DECODED_CACHE: 320  # About 250 GB for ImageNet-1k, in $VITKILN_CACHE on each machine.
  BATCH_SIZE: 128
  NAFLEX:
    TRAIN_SEQ_LENS: [144, 256, 400]  # 400 patches are 320 pixels squared, which is what the cache holds.
    EVAL_SEQ_LEN: 400
TRAIN:
  EPOCHS: 120
  WARMUP_EPOCHS: 5
  BASE_LR: 1.5e-3
  OPTIMIZER: {NAME: muon, MOMENTUM: 0.95}
  SAVE_STEPS: 0
  SAVE_MINUTES: 10
