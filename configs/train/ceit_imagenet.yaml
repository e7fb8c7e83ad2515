# The authors' ImageNet recipe, for a global batch of 1024: 8 GPUs of 128. Not run by us.
model: ceit_tiny_patch16_224
num_classes: 1000
batch_size: 128
input_size: [3, 224, 224]
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
crop_pct: 0.875
interpolation: bicubic
opt: adamw
weight_decay: 0.05
lr_base: 5.0e-4
lr_base_size: 512
lr_base_scale: linear
sched: cosine
epochs: 300
warmup_epochs: 5
warmup_lr: 1.0e-6
min_lr: 1.0e-5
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
