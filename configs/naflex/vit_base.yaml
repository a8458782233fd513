BASE: vit_small.yaml
MODEL:
  NAME: naflexvit_base_patch16
  DROP_PATH_RATE: 0.3
  NAFLEXVIT: {EMBED_DIM: 768, NUM_HEADS: 12}
