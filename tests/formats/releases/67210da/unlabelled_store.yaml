BASE: base.yaml
DATA: {DATA_PATH: data/flat, UNLABELLED: true}
TRAIN: {BASE_LR: 1}
DISTILL: {TARGET: embedding, TEACHER_LOGITS_PATH: 67210da/unlabelled_store}
