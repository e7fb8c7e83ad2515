# The second stage of hybrid_vit_micro_24.synthetic. micro_stage1.yaml explains the fields.
model: hybrid_vit_micro_24
start: runs/micro_stage1/model
seed: 1
steps: 6000
lr: 0.003
decay_share: 0.7
mixture: {strokes: 12, handwritten: 24, printed: 4, textures: 16, objects: 16, pictures: 16, scenes: 8}
trained: [{level: 4, pool: 1}, {level: 2, pool: 3, weight: 0.5}, {level: 1, pool: 2, weight: 0.25}]
embedding: [{level: 4, pool: 1, weight: 1.3}, {level: 2, pool: 3, weight: 1.2}, {level: 1, pool: 12}, {level: 1, pool: 1, weight: 1.7}, {level: 0, pool: 1, weight: 2.9}]
