BASE: [base/11m.yaml, base/22kto1k.yaml]
MODEL: {NAME: TinyViT-11M-22kto1k}
