BASE: base.yaml
MODEL: {TYPE: transformers, NAME: swin, TRANSFORMERS: {NAME: swin}}
DATA: {DATA_PATH: data/folders, VAL_HOLDOUT: 0.25}
TRAIN: {BASE_LR: 0.5, LAYER_LR_DECAY: 0.8, OPTIMIZER: {NAME: adamw}}
