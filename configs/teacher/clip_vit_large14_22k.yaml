# TinyViT's teacher. Pass its weights as DISTILL.TEACHER_WEIGHTS or, without a student's config, as --resume.
MODEL: {TYPE: clip_vit_large14_224}
DATA: {DATASET: imagenet22k, MEAN_AND_STD_TYPE: clip, NUM_WORKERS: auto}
AUG: {MIXUP: 0, CUTMIX: 0}
