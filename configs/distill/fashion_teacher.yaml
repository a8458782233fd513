# A small ResNet at 48 pixels, the teacher of fashion_student.yaml.
PRINT_FREQ: 100
MODEL:
  TYPE: timm
  NAME: resnet_fashion
  DROP_PATH_RATE: 0
  TIMM: {NAME: test_resnet}
DATA: {IMG_SIZE: 48, IN_CHANS: 1, NUM_WORKERS: 1}
AUG: {SCALE: [0.7, 1], HFLIP: 0.5, AUTO_AUGMENT: none, COLOR_JITTER: 0, MIXUP: 0, CUTMIX: 0, REPROB: 0}
TRAIN: {EPOCHS: 2, WARMUP_EPOCHS: 0.3, BASE_LR: 2e-2}
