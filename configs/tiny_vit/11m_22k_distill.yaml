BASE: [base/11m.yaml, base/22k_distill.yaml]
MODEL: {NAME: TinyViT-11M-22k-distill}
