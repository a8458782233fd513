BASE: base.yaml
DATA: {DATA_PATH: data/tables, VAL_HOLDOUT: 0.25, MULTI_LABEL: true, TABLE: {TRAIN: confidence.csv}}
