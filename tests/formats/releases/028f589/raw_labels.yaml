BASE: base.yaml
DATA: {DATA_PATH: data/tables/raw_spellings.csv, VAL_HOLDOUT: 0.25}
