BASE: [base/5m.yaml, base/22kto1k.yaml]
MODEL: {NAME: TinyViT-5M-22kto1k}
