BASE: base.yaml
DATA: {DATA_PATH: data, MULTI_LABEL: true, VAL_HOLDOUT: 0.25, TABLE: {TRAIN: tags.csv}}
TRAIN: {EPOCHS: 3}
