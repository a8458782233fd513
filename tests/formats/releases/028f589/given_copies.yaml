BASE: base.yaml
DATA: {DATA_PATH: data/given_copies}
