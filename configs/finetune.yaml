# Fine-tuning on your own class folders. MODEL.TIMM.NAME may be any timm model with pretrained weights.
BASE: timm/resnet18.yaml
TAG: finetune
DATA: {DATASET: folder, BATCH_SIZE: 32, APPLY_EXIF: true}
AUG: {SCALE: [0.35, 1], AUTO_AUGMENT: none, COLOR_JITTER: 0.2, MIXUP: 0, CUTMIX: 0, REPROB: 0}
# At this batch of 32 on one GPU, the peak rate is 1e-3. It grows with the square root of the global batch.
TRAIN: {EPOCHS: 10, WARMUP_EPOCHS: 1, BASE_LR: 1.6e-2, LR_SCALING: sqrt, WEIGHT_DECAY: 0.01, LAYER_LR_DECAY: 0.85}
