# Shared by the stages that start from --pretrained.
AUG: {MIXUP: 0, CUTMIX: 0}
TRAIN: {EPOCHS: 30, WARMUP_EPOCHS: 5, WEIGHT_DECAY: 1e-8, EVAL_BN_WHEN_TRAINING: true}
