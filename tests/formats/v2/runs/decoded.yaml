BASE: base.yaml
DATA: {DATA_PATH: pack, MULTI_LABEL: true}
TRAIN: {EPOCHS: 3}
