# The shipped edgevit_nano_24.synthetic. It learns which images the `taught` levels of the teacher find alike.
model: edgevit_nano_24
teacher: hybrid_vit_micro_24.synthetic
taught: [{level: 4, pool: 1}, {level: 2, pool: 3}, {level: 1, pool: 1, weight: 1.5}]
seed: 2
steps: 2000
lr: 0.006
decay_share: 0.7
mixture: {strokes: 8, handwritten: 16, printed: 4, textures: 12, objects: 12, pictures: 8, scenes: 4}
trained: [{level: 2, pool: 1}, {level: 1, pool: 3, weight: 0.5}]
embedding: [{level: 2, pool: 1}, {level: 1, pool: 3}, {level: 0, pool: 1}]
