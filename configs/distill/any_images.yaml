# Distils a teacher's embedding and patches into a ResNet-18 on any images, without labels. Name the teacher in DISTILL.TEACHER.
# With DISTILL.TEACHER_LOGITS_PATH, save-logits runs it on five views of each image, and training replays those.
BASE: ../timm/resnet18.yaml
TAG: distilled
DATA: {DATASET: folder, UNLABELLED: true, BATCH_SIZE: 32}
AUG: {SCALE: [0.25, 1], AUTO_AUGMENT: none, COLOR_JITTER: 0.2, MIXUP: 0, CUTMIX: 0, REPROB: 0}
TRAIN: {EPOCHS: 20, WARMUP_EPOCHS: 1, BASE_LR: 1.6e-2, LR_SCALING: sqrt, WEIGHT_DECAY: 0.01}
DISTILL: {TARGET: [embedding, patches], STORED_EPOCHS: 5}
