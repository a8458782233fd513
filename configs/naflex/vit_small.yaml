# vit_naflex.yaml without its demo.
BASE: ../vit_naflex.yaml
DEMO: ''
