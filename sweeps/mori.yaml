# MoRI between nodes: the kernel type, queue pairs and dispatch cap of expert parallelism, and the
# queue pairs of KV transfer. It needs --ray with two like nodes, and best a recipe.
kind: mori
kernels: [v1, v1_ll, async_ll]
queue_pairs: [1, 2, 4]
tokens: [16, 128]
transfer_sizes: [16K, 128K, 1M]
deadline: 10m  # MoRI compiles its kernels at the first launch
