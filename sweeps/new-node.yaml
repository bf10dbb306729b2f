# Is the node what it should be, what does it achieve, and how should it be set?
kind: new-node
collectives: [all_reduce, all_gather, reduce_scatter, alltoall]
ranks: [8, 4, 2]
tolerance: 0.1

# On a healthy node, these follow. With `model` or `recipe`, so does tp4-decode.
tune: [rccl, overlap]
