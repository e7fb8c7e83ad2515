# CNN, patch ViT and hybrid at the lab models' budget. The patch ViT's MLP is widened to match.
data: glyphs
models:
  - plain_cnn_24
  - hybrid_vit_lab_patch8_24,mlp_ratio=4.25
  - hybrid_vit_lab_24
seeds: [0, 1, 2]
epochs: 30
shift: 1
