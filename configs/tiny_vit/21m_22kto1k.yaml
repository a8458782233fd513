BASE: [base/21m.yaml, base/22kto1k.yaml]
MODEL: {NAME: TinyViT-21M-22kto1k}
