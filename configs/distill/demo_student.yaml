# The distillation demo's NaFlex student. This one file drives save-logits, check-logits and training.
BASE: [../vit_naflex.yaml, ../demo.yaml]
DEMO: ''
TAG: distilled
DISTILL:
  TEACHER: demo_teacher.yaml
  TEACHER_LOGITS_PATH: output/demo_logits
