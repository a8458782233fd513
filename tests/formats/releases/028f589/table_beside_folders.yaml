BASE: base.yaml
DATA: {DATA_PATH: data/table_beside_folders, VAL_HOLDOUT: 0.25}
