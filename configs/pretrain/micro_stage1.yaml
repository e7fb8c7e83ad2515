# The first stage of hybrid_vit_micro_24.synthetic, from random weights.
model: hybrid_vit_micro_24
steps: 1600
# The rate warms up, holds, and falls in a line to zero over the last `decay_share` of the steps.
lr: 0.004
decay_share: 0.6
# Things of each kind in a batch; each gives two images.
mixture: {strokes: 16, handwritten: 24, printed: 8, textures: 16, objects: 12, pictures: 12, scenes: 8}
# The feature levels that have a loss, each averaged to pool × pool; `weight` scales that loss.
trained: [{level: 4, pool: 1}]
# What `embed` gives, and the log scores. It may change between runs of one checkpoint.
embedding: [{level: 4, pool: 1}, {level: 2, pool: 3}, {level: 1, pool: 1}]
