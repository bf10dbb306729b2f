# RCCL and HIP knobs. commtune/config/catalog.py describes each key.
# Sources are files of github.com/ROCm/rocm-systems, under projects/rccl unless another is named.
# They are development revisions, so version ranges are a guide: the log says what was read.

NCCL_ALGO:
  values: [unset, Ring, Tree]
  allowed: [Ring, Tree, "Ring,Tree", ^Ring, ^Tree]
  bypassed_by: &paths [DDA, MSCCL, MSCCL++, direct all-gather, send/receive]
  logged: true
  effect: >-
    Filters the cost model. Tree is for all-reduce only, and an impossible request runs as
    Ring/Simple. From RCCL 2.31 any value turns DDA off.
  source: src/enqueue.cc
NCCL_PROTO:
  values: [unset, LL, LL128, Simple]
  allowed: [LL, LL128, Simple, "LL,Simple", "LL,LL128", "LL128,Simple", ^LL, ^LL128, ^Simple]
  bypassed_by: *paths
  logged: true
  effect: >-
    One protocol for every size, without AMD's size cut-offs. LL halves the payload rate. LL128 may
    be replaced by Simple on one node.
  source: src/enqueue.cc, CHANGELOG.md
RCCL_OVERRIDE_ALGO:
  values: [unset, Ring, Tree]
  allowed: [Ring, Tree]
  rccl: ">=2.26.6"
  bypassed_by: *paths
  effect: Replaces the algorithm after the cost model has chosen.
  source: src/rccl_wrap.cc
RCCL_OVERRIDE_PROTO:
  values: [unset, LL, LL128, Simple]
  allowed: [LL, LL128, Simple]
  rccl: ">=2.26.6"
  bypassed_by: *paths
  effect: Replaces the protocol after the cost model has chosen.
  source: src/rccl_wrap.cc
NCCL_MIN_NCHANNELS:
  type: integer
  values: [unset, 32, 64, 112]
  bypassed_by: *paths
  logged: true
  effect: >-
    Floor on the channels built and used. Dropped when above 64 with under 8 ranks, or above the
    maximum. Clamped to 64 across nodes.
  source: src/graph/connect.cc
NCCL_MAX_NCHANNELS:
  type: integer
  values: [unset, 32, 64, 112]
  bypassed_by: *paths
  logged: true
  effect: Ceiling on channels. A low value disables MSCCL's algorithms.
  source: src/graph/connect.cc
RCCL_DDA_ENABLE:
  type: integer
  values: [unset, 0]
  allowed: &switch [0, 1]
  default: 1
  rccl: ">=2.30.4"
  logged: true
  effect: >-
    Direct access to peers, for 8 ranks on one node with a process per GPU. It takes a call before
    any rule can.
  source: src/rccl_wrap.cc
RCCL_DDA_THRESHOLD:
  type: integer
  values: [unset, 8M, 32M, 128M]
  default: 64 or 128 MiB on gfx950
  rccl: ">=2.30.4"
  logged: true
  effect: The largest size that DDA takes. Before RCCL 2.31, gfx942 ignores it and uses 8 MiB.
  source: src/rccl_wrap.cc
RCCL_MSCCL_ENABLE:
  type: integer
  values: [unset, 0, 1]
  allowed: *switch
  default: 1 in RCCL 2.21
  rocm: "<7.13"
  logged: true
  effect: MSCCL takes the sizes that its XML files cover, before any rule can.
  source: CHANGELOG.md
RCCL_MSCCL_FORCE_ENABLE:
  type: integer
  values: [unset, 1]
  allowed: *switch
  default: 0
  rocm: "<7.13"
  logged: true
  effect: Turns MSCCL on for GPUs other than the MI300X.
  source: docs/how-to/rccl-usage-tips.rst
RCCL_MSCCLPP_ENABLE:
  type: integer
  values: [unset, 0, 1]
  allowed: *switch
  rocm: ">=6.3,<7.13"
  logged: true
  effect: >-
    MSCCL++ takes small all-reduces and all-gathers, if it was built in. On ROCm 6.4.0 it can give
    wrong sums with LL under graphs.
  source: docs/how-to/rccl-usage-tips.rst; ROCm/legacy-rocm-build issue 4616
RCCL_MSCCLPP_THRESHOLD:
  type: integer
  values: [unset, 256K, 4M, 16M]
  default: 1 MiB
  rocm: ">=6.3,<7.13"
  logged: true
  effect: The largest size that MSCCL++ takes.
  source: docs/how-to/rccl-usage-tips.rst
RCCL_DIRECT_ALLGATHER_DISABLE:
  type: integer
  values: [unset, 1]
  allowed: *switch
  default: 0
  rccl: ">=2.26.6"
  bypassed_by: [DDA]
  logged: true
  effect: Direct all-gather takes small sizes at a multiple of 8 ranks, before any rule can.
  source: src/rccl_wrap.cc
RCCL_DIRECT_ALLGATHER_THRESHOLD:
  type: integer
  values: [unset, 1M, 16M]
  default: on one node, 8 MiB on gfx950 and 4 MiB on gfx942
  rccl: ">=2.26.6"
  bypassed_by: [DDA]
  logged: true
  effect: The largest size that direct all-gather takes.
  source: src/rccl_wrap.cc
RCCL_WARP_SPEED_AUTO:
  type: integer
  values: [unset, 0]
  allowed: *switch
  default: 1
  rocm: ">=7.11"
  bypassed_by: *paths
  logged: true
  effect: >-
    Four channels a block for large rings on one gfx950 node. Under it a rule's channel count means
    a quarter of what the variables' does.
  source: src/rccl_wrap.cc
RCCL_WARP_SPEED_AR_THRESHOLD:
  type: integer
  values: [unset, 16M, 256M]
  default: 64 MiB
  rocm: ">=7.11"
  bypassed_by: *paths
  logged: true
  effect: The smallest all-reduce that WarpSpeed takes.
  source: src/rccl_wrap.cc
RCCL_WARP_SPEED_AG_THRESHOLD:
  type: integer
  values: [unset, 32M, 512M]
  default: 128 MiB
  rocm: ">=7.11"
  bypassed_by: *paths
  logged: true
  effect: The smallest all-gather that WarpSpeed takes.
  source: src/rccl_wrap.cc
RCCL_WARP_SPEED_RS_THRESHOLD:
  type: integer
  values: [unset, 128M, 512M]
  default: 2 GiB
  rocm: ">=7.11"
  bypassed_by: *paths
  logged: true
  effect: The smallest reduce-scatter that WarpSpeed takes.
  source: src/rccl_wrap.cc
NCCL_BUFFSIZE:
  type: integer
  values: [unset, 2M, 8M, 16M]
  default: 4 MiB
  bypassed_by: [DDA, MSCCL++]
  logged: true
  effect: The Simple protocol's buffer for each connection. It costs GPU memory.
  source: src/init.cc
RCCL_THREADS_PER_BLOCK:
  type: integer
  values: [unset, 256, 512]
  default: -1
  rocm: ">=7.11"
  bypassed_by: *paths
  logged: true
  effect: Block size, rounded up to a multiple of 64, at least 192, and capped for each GPU.
  source: src/rccl_wrap.cc
NCCL_NTHREADS:
  type: integer
  values: [unset, 256, 512]
  bypassed_by: *paths
  logged: true
  effect: Block size. On one node RCCL fixes its own and overrides this.
  source: src/rccl_wrap.cc
RCCL_UNROLL_FACTOR:
  type: integer
  values: [unset, 0, 1, 2]
  allowed: [-1, 0, 1, 2, 3, 4, 5]
  default: -1
  rocm: ">=7.11"
  bypassed_by: [DDA]
  logged: true
  effect: Exponent of the kernels' unrolling. A factor that was not built fails at start-up.
  source: src/rccl_wrap.cc, CHANGELOG.md
NCCL_MIN_P2P_NCHANNELS:
  type: integer
  values: [unset, 8, 32, 64]
  allowed: &powers [1, 2, 4, 8, 16, 32, 64]
  default: 1
  bypassed_by: [DDA]
  logged: true
  effect: Floor on the channels of all-to-all and send/receive.
  source: src/graph/paths.cc
NCCL_MAX_P2P_NCHANNELS:
  type: integer
  values: [unset, 8, 32]
  allowed: *powers
  default: 64
  bypassed_by: [DDA]
  logged: true
  effect: Ceiling on the channels of all-to-all and send/receive.
  source: src/graph/paths.cc
NCCL_NCHANNELS_PER_PEER:
  type: integer
  values: [unset, 2, 4, 8]
  allowed: [1, 2, 4, 8, 16, 32]
  rccl: "<2.31"
  rocm: ">=5.7"
  bypassed_by: [DDA]
  logged: true
  effect: >-
    Channels to each peer in all-to-all and send/receive. Values other than powers of two up to 32
    have given silently wrong data.
  source: src/graph/paths.cc; ROCm/rocm-systems issue 6307
HSA_NO_SCRATCH_RECLAIM:
  type: integer
  values: [1]
  allowed: *switch
  effect: >-
    RCCL refuses to start without it on older runtimes and firmware. Sweeps on AMD GPUs set it to 1
    in every arm, unless the node has a value.
  source: src/init.cc
GPU_MAX_HW_QUEUES:
  type: integer
  values: [unset, 1, 2, 3, 4, 5, 6, 7, 8]
  default: 4
  provisional: true
  effect: >-
    HIP's hardware queues for each device and stream priority. A benchmark with one stream cannot
    rank it: use the overlap sweep.
  source: ROCm/clr, rocclr/utils/flags.hpp
CUDA_DEVICE_MAX_CONNECTIONS:
  type: integer
  values: [unset, 1, 2, 8, 32]
  default: 8
  provisional: true
  effect: NVIDIA's counterpart of GPU_MAX_HW_QUEUES.
  source: CUDA C++ Programming Guide, environment variables
HIP_FORCE_DEV_KERNARG:
  type: integer
  values: [unset, 0, 1]
  allowed: *switch
  default: 1
  effect: Keeps kernel arguments in GPU memory, which changes launch latency.
  source: ROCm/clr, rocclr/utils/flags.hpp
NCCL_IGNORE_CPU_AFFINITY:
  type: integer
  values: [unset, 1]
  allowed: *switch
  default: 0
  logged: true
  effect: Uses the CPUs near each GPU, not the launcher's. For several nodes.
  source: docs/how-to/rccl-usage-tips.rst

# Between nodes.
NCCL_IB_QPS_PER_CONNECTION:
  type: integer
  values: [unset, 2, 4]
  default: 1
  logged: true
  effect: Queue pairs for each RDMA connection, which spread it over a fabric's paths.
  source: NVIDIA/nccl, src/transport/net_ib
NCCL_IB_SPLIT_DATA_ON_QPS:
  type: integer
  values: [unset, 1]
  allowed: *switch
  default: 0
  logged: true
  effect: Splits each message over the queue pairs, where 0 takes them in turn.
  source: NVIDIA/nccl, src/transport/net_ib
NCCL_CROSS_NIC:
  type: integer
  values: [unset, 0, 1]
  allowed: [0, 1, 2]
  default: 2
  logged: true
  effect: Whether a ring may use different network cards on different nodes.
  source: NVIDIA/nccl, src/graph/search.cc
NCCL_PXN_DISABLE:
  type: integer
  values: [unset, 0, 1]
  allowed: *switch
  logged: true
  effect: Whether a GPU may send through a peer's network card.
  source: NVIDIA/nccl, src/graph/paths.cc
NCCL_P2P_NET_CHUNKSIZE:
  type: integer
  values: [unset, 256K, 512K]
  default: 128 KiB
  logged: true
  effect: The piece size of send/receive over the network.
  source: NVIDIA/nccl, src/init.cc
