# An ImageNet-1k teacher whose weights download by themselves.
BASE: ../timm/resnet18.yaml
MODEL: {TIMM: {NAME: resnet50.a1_in1k}}
