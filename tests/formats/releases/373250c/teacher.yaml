BASE: base.yaml
DATA: {DATA_PATH: data/teacher}
