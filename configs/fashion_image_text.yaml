# The Fashion-MNIST NaFlex ViT against a frozen sentence encoder, scored by the nearest prompt. Needs the text extra.
BASE: fashion_mnist.yaml
MODEL: {NAME: naflexvit_fashion_text}
TEXT:
  ENABLED: true
  MODEL: sentence-transformers/all-MiniLM-L6-v2
  FROZEN: true
  EMBED_DIM: 64
TRAIN: {EPOCHS: 2, BASE_LR: 6e-3}
