BASE: finetune.yaml
TRAIN: {BASE_LR: 2.5e-4, MIN_LR: 1e-5, LAYER_LR_DECAY: 0.8}
