BASE: swin_tiny.yaml
MODEL: {TYPE: swinv2, NAME: swinv2_tiny_patch4_window8_256, SWINV2: {WINDOW_SIZE: 8}}
DATA: {IMG_SIZE: 256}
