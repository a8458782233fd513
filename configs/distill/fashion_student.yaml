# The Fashion-MNIST NaFlex ViT, for one epoch with shifts and flips. Without a logits path its teacher runs online.
BASE: ../fashion_mnist.yaml
TAG: distilled
AUG: {NO_AUG: false, HFLIP: 0.5, AUTO_AUGMENT: none, COLOR_JITTER: 0, MIXUP: 0, CUTMIX: 0, REPROB: 0}
TRAIN: {EPOCHS: 1}
DISTILL:
  TEACHER: fashion_teacher.yaml
  LOGITS_TOPK: 5
