# Set DISTILL.TEACHER_LOGITS_PATH to learn from a store; without it the teacher runs online.
BASE: vit_small.yaml
MODEL: {NAME: naflexvit_small_distilled, DROP_PATH_RATE: 0}
DISTILL: {TEACHER: ../teacher/resnet50.yaml}
