# The defaults of the keys are Swin-T and its ImageNet-1k recipe.
COMPILE: auto
MODEL: {TYPE: swin, NAME: swin_tiny_patch4_window7_224, DROP_PATH_RATE: 0.2}
DATA: {NUM_WORKERS: auto}
