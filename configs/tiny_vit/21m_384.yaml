BASE: [base/21m.yaml, base/finetune.yaml]
MODEL: {NAME: TinyViT-21M-224to384, TINY_VIT: {WINDOW_SIZES: [12, 12, 24, 12]}}
DATA: {IMG_SIZE: 384}
TRAIN: {BASE_LR: 2e-5, WARMUP_LR: 2e-8, MIN_LR: 2e-7}
TEST: {CROP: false}
