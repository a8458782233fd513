BASE: [base/5m.yaml, base/22k_distill.yaml]
MODEL: {NAME: TinyViT-5M-22k-distill}
