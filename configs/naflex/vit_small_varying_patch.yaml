# One set of weights for several patch sizes.
BASE: vit_small.yaml
MODEL: {NAME: naflexvit_small_varying_patch}
DATA:
  NAFLEX: {PATCH_SIZE_CHOICES: [12, 16, 24], PATCH_SIZE_PROBS: [0.25, 0.5, 0.25]}
