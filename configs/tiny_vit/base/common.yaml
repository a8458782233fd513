# Shared by all TinyViT recipes. The defaults of the keys are TinyViT's ImageNet-1k recipe.
COMPILE: auto
MODEL: {TYPE: tiny_vit}
DATA: {NUM_WORKERS: auto}
