BASE: base.yaml
DATA: {DATA_PATH: data/tables/patients.csv, VAL_HOLDOUT: 0.25}
