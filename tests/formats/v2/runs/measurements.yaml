BASE: base.yaml
DATA: {DATA_PATH: data, BATCH_SIZE: 16, VAL_HOLDOUT: 0.2, TABLE: {TRAIN: measurements.csv}}
TRAIN: {BASE_LR: 20}
