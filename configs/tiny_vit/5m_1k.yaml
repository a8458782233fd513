BASE: base/5m.yaml
MODEL: {NAME: TinyViT-5M-1k}
