BASE: base.yaml
DATA: {DATA_PATH: data/fold, GROUP_PATTERN: '(p\d+)_', FOLDS: 3, FOLD: 1}
