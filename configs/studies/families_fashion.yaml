# CNN, patch ViT and hybrid at the lab models' budget. The patch ViT's MLP is widened to match.
data: fashion-mnist
models:
  - plain_cnn_24
  - hybrid_vit_lab_patch8_24,mlp_ratio=4.25
  - hybrid_vit_lab_24
seeds: [0, 1, 2]
epochs: 8
shift: 1
flip: true
