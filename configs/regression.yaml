# Fine-tuning to predict numbers from a table. Flips, strong crops, colour changes and mixing often change the true
# value, so the model sees nearly the whole image as it is. Turn on those that leave your own values alone.
BASE: finetune.yaml
TAG: regression
DATA: {REGRESSION: true}
AUG: {SCALE: [0.9, 1], RATIO: [0.95, 1.05], CROP_FOLLOWS_ASPECT: true, COLOR_JITTER: 0, MIXUP: 0, CUTMIX: 0}
TEST: {CROP: false}
