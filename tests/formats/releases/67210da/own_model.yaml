BASE: base.yaml
MODEL: {NAME: own, FACTORY: "own_data:model"}
DATA: {DATA_PATH: data/folders, VAL_HOLDOUT: 0.25}
