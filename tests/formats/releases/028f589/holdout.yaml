BASE: base.yaml
DATA: {DATA_PATH: data/folders, VAL_HOLDOUT: 0.25}
