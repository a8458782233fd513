BASE: base.yaml
DATA: {DATA_PATH: data/avif_given}
