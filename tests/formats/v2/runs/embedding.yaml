BASE: base.yaml
DATA: {DATA_PATH: data/images, BATCH_SIZE: 16}
DISTILL: {TARGET: embedding, TEACHER_LOGITS_PATH: store}
TRAIN: {BASE_LR: 1}
