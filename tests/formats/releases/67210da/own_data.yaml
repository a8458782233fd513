BASE: base.yaml
DATA: {FACTORY: "own_data:data", VAL_HOLDOUT: 0.25}
