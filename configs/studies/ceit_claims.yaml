# CeiT's three modules at nano scale: each switched off, a 1×1 LeFF kernel, and all off, which is a plain ViT.
data: fashion-mnist
max_labels: 5000
models:
  - ceit_nano_24
  - ceit_nano_24,i2t=False
  - ceit_nano_24,leff=False
  - ceit_nano_24,lca=False
  - ceit_nano_24,leff_kernel=1
  - ceit_nano_24,i2t=False,leff=False,lca=False
seeds: [0, 1, 2]
epochs: 10
lr: 0.001
shift: 1
flip: true
