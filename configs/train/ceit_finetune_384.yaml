# From 224 to 384 pixels: pass the 224 checkpoint as --pretrained-path; its position embedding is resampled.
# The schedule is our choice, not the authors'. Not run by us.
model: ceit_tiny_patch16_384
pretrained: true
num_classes: 1000
batch_size: 64
input_size: [3, 384, 384]
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
crop_pct: 0.875
interpolation: bicubic
opt: adamw
weight_decay: 1.0e-8
lr_base: 5.0e-6
lr_base_size: 512
lr_base_scale: linear
sched: cosine
epochs: 30
warmup_epochs: 0
min_lr: 1.0e-6
drop_path: 0.1
smoothing: 0.1
aa: rand-m9-mstd0.5-inc1
mixup: 0.8
cutmix: 1.0
reprob: 0.25
remode: pixel
aug_repeats: 3
model_ema: true
model_ema_decay: 0.99996
train_interpolation: bicubic
amp: true
