# timm's pretrained ResNet-18. With --eval it checks a data set and the pipeline against a known model.
DATA: {NUM_WORKERS: auto}
MODEL:
  TYPE: timm
  DROP_PATH_RATE: 0
  TIMM: {NAME: resnet18.a1_in1k, PRETRAINED: true}
