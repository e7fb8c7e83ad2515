# Fine-tuning on your own photographs: add --data-dir and --num-classes. A starting point, not tuned.
model: hybrid_vit_r18_224
pretrained: true
batch_size: 32
input_size: [3, 224, 224]
mean: [0.485, 0.456, 0.406]
std: [0.229, 0.224, 0.225]
crop_pct: 0.95
interpolation: bicubic
opt: adamw
lr: 3.0e-4
weight_decay: 0.05
sched: cosine
sched_on_updates: true
epochs: 20
warmup_epochs: 1
drop_path: 0.1
smoothing: 0.1
scale: [0.5, 1.0]
train_interpolation: bicubic
