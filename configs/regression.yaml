# Fine-tuning to predict numbers from a table. With DATA.REGRESSION the model sees nearly the whole image as it is,
# since flips, strong crops, colour changes and mixing often change the true value. Turn on those that leave yours alone.
BASE: finetune.yaml
TAG: regression
DATA: {REGRESSION: true}
