AMP_DTYPE: auto
AMP_ENABLE: true
AMP_OPT_LEVEL: ''
AUG:
  AUTO_AUGMENT: rand-m9-mstd0.5-inc1
  COLOR_JITTER: 0.4
  COLOR_JITTER_PROB: 1.0
  CROP_FOLLOWS_ASPECT: false
  CUTMIX: 1.0
  CUTMIX_MINMAX: null
  GAUSSIAN_BLUR_PROB: 0.0
  GRAYSCALE_PROB: 0.0
  HFLIP: 0.5
  MIXUP: 0.8
  MIXUP_MODE: batch
  MIXUP_PROB: 1.0
  MIXUP_SWITCH_PROB: 0.5
  NO_AUG: false
  RATIO:
  - 0.75
  - 1.3333333333333333
  RECOUNT: 1
  REMODE: pixel
  REPEATS: 1
  REPROB: 0.0
  REUNIT: region
  SCALE:
  - 0.08
  - 1.0
  VFLIP: 0.0
COMPILE: false
DATA:
  APPLY_EXIF: true
  ASPECT_BUCKETS: []
  BATCH_SIZE: 4
  CACHE_MODE: part
  DATASET: imagenet
  DATA_PATH: data/tables/raw_spellings.csv
  DEBUG: false
  FACTORY: ''
  FNAME_FORMAT: '{}.jpeg'
  HOLDOUT_SEED: 0
  IMG_DTYPE: float32
  IMG_SIZE: 16
  INTERPOLATION: bicubic
  IN_CHANS: 3
  LAYOUT: auto
  MAX_BAD_IMAGES: 0
  MEAN_AND_STD_TYPE: default
  NAFLEX:
    ENABLED: false
    EVAL_SEQ_LEN: 576
    PATCH_SIZE: 16
    PATCH_SIZE_CHOICES: []
    PATCH_SIZE_PROBS: []
    TRAIN_SEQ_LENS:
    - 128
    - 256
    - 576
    - 784
    - 1024
  NUM_WORKERS: 0
  PIN_MEMORY: true
  SEED: 0
  START_METHOD: default
  STREAM:
    SAMPLES: 0
    SHARDS_ITSELF: null
    SHUFFLE_BUFFER: 1000
  VAL_HOLDOUT: 0.25
  VAL_PATH: ''
  ZIP_MODE: false
DEMO: ''
DISTILL:
  CHECK_SAMPLES: 0
  CHECK_TOLERANCE: 0.01
  ENABLED: false
  HARD_LABEL_WEIGHT: 0.0
  LOGITS_TOPK: 100
  REUSE_EPOCHS: false
  SAVE_TEACHER_LOGITS: false
  SKIP_EVAL: false
  TEACHER: ''
  TEACHER_LOGITS_PATH: ''
  TEACHER_WEIGHTS: ''
  TEMPERATURE: 1.0
EVAL_MODE: false
FUSED_LAYERNORM: false
FUSED_WINDOW_PROCESS: false
LOCAL_RANK: 0
MODEL:
  CLASS_ORDER_22K: imagenet-22k
  DROP_PATH_RATE: 0.0
  DROP_RATE: 0.0
  LABEL_SMOOTHING: 0.1
  NAFLEXVIT:
    DEPTH: 1
    EMBED_DIM: 16
    GLOBAL_POOL: avg
    LAYER_SCALE: null
    MLP_RATIO: 1.0
    NUM_HEADS: 2
    PATCH_SIZE: 4
    POS_GRID:
    - 4
    - 4
    REG_TOKENS: 0
  NAME: naflexvit
  NUM_CLASSES: 6
  PRETRAINED: ''
  RESUME: ''
  SWIN:
    APE: false
    DEPTHS:
    - 2
    - 2
    - 6
    - 2
    EMBED_DIM: 96
    IN_CHANS: 3
    MLP_RATIO: 4.0
    NUM_HEADS:
    - 3
    - 6
    - 12
    - 24
    PATCH_NORM: true
    PATCH_SIZE: 4
    QKV_BIAS: true
    QK_SCALE: null
    WINDOW_SIZE: 7
  SWINV2:
    APE: false
    DEPTHS:
    - 2
    - 2
    - 6
    - 2
    EMBED_DIM: 96
    IN_CHANS: 3
    MLP_RATIO: 4.0
    NUM_HEADS:
    - 3
    - 6
    - 12
    - 24
    PATCH_NORM: true
    PATCH_SIZE: 4
    PRETRAINED_WINDOW_SIZES:
    - 0
    - 0
    - 0
    - 0
    QKV_BIAS: true
    WINDOW_SIZE: 7
  TIMM:
    ARGS: {}
    NAME: ''
    PRETRAINED: false
  TINY_VIT:
    DEPTHS:
    - 2
    - 2
    - 6
    - 2
    EMBED_DIMS:
    - 96
    - 192
    - 384
    - 576
    IN_CHANS: 3
    LOCAL_CONV_SIZE: 3
    MBCONV_EXPAND_RATIO: 4.0
    MLP_RATIO: 4.0
    NUM_HEADS:
    - 3
    - 6
    - 12
    - 18
    WINDOW_SIZES:
    - 7
    - 7
    - 14
    - 7
  TYPE: naflexvit
ONLY_CPU: true
OUTPUT: 028f589/out/raw_labels/naflexvit/default
PRINT_FREQ: 1
SAVE_FREQ: 1
SEED: 0
TAG: default
TEST:
  CROP: true
  SEQUENTIAL: false
  SHUFFLE: false
  USE_EMA: false
TEXT:
  EMBED_DIM: 512
  ENABLED: false
  FROZEN: false
  LR_SCALE: 0.1
  MAX_LENGTH: 77
  MODEL: openai/clip-vit-base-patch16
  TEMPLATES:
  - this is a photo of <>.
  TOKENIZER: openai/clip-vit-base-patch16
THROUGHPUT_MODE: false
TRAIN:
  ACCUMULATION_STEPS: 1
  ALLOW_CHANGES: false
  AUTO_RESUME: true
  BASE_LR: 10.0
  CLIP_GRAD: 5.0
  EMA_DECAY: 0.0
  EPOCHS: 3
  EVAL_BN_WHEN_TRAINING: false
  KEEP_CHECKPOINTS: 3
  LAYER_LR_DECAY: 1.0
  LR_SCHEDULER:
    DECAY_EPOCHS: 30.0
    DECAY_RATE: 0.1
    GAMMA: 0.1
    MULTISTEPS: []
    NAME: cosine
    WARMUP_PREFIX: false
  MAX_SKIPPED_STEPS: 10
  MIN_LR: 5.0e-06
  OPTIMIZER:
    BETAS:
    - 0.9
    - 0.999
    EPS: 1.0e-08
    MOMENTUM: 0.9
    NAME: sgd
  SAVE_STEPS: 0
  START_EPOCH: 0
  SYNC_BN: false
  USE_CHECKPOINT: false
  WARMUP_EPOCHS: 0.5
  WARMUP_LR: 5.0e-07
  WEIGHT_DECAY: 0.05
USE_WANDB: false
