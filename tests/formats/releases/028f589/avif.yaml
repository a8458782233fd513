BASE: base.yaml
DATA: {DATA_PATH: data/avif, VAL_HOLDOUT: 0.25}
