BASE: [base/21m.yaml, base/22k_distill.yaml]
MODEL: {NAME: TinyViT-21M-22k-distill}
