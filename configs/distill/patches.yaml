# Distils DINOv2's patches and embedding into a small backbone for segmentation or depth, on any images, without labels.
# The teacher first runs on five views of each image, at about 1.5 KB a view. Training replays those.
BASE: any_images.yaml
TAG: patches
DISTILL:
  TEACHER: transformers:facebook/dinov2-small
  SAVE_MISSING: true
