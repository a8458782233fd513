# A small classifier from a teacher, such as the checkpoint that `probe` writes. Name that in DISTILL.TEACHER, and any
# further photos in DATA.UNLABELLED_PATH. The teacher first runs on two views of each, which training replays.
BASE: ../finetune.yaml
TAG: small
DISTILL: {SAVE_MISSING: true, STORED_EPOCHS: 2, HARD_LABEL_WEIGHT: 0.5}
