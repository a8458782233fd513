BASE: base.yaml
DATA: {DATA_PATH: data/tables, VAL_HOLDOUT: 0.25, TABLE: {TRAIN: loose_table.csv}}
