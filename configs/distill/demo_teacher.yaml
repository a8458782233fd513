# The distillation demo's teacher: a small fixed-size ResNet on the synthetic set.
BASE: ../demo.yaml
MODEL:
  TYPE: timm
  NAME: resnet_demo
  TIMM: {NAME: test_resnet}
DATA: {IMG_SIZE: 64}
TRAIN: {BASE_LR: 0.15}
