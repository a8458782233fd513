BASE: base.yaml
DATA: {DATA_PATH: data/copies, VAL_HOLDOUT: 0.25}
