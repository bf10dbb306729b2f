# What each GPU should be. Rates are GB/s (1e9 bytes); link rates are one way.
# `references` are other people's measurements and pass marks, shown beside ours.

gpus:
  mi300x:
    name: MI300X
    gfx: gfx942
    device_ids: [0x74a1, 0x74b5]  # physical and virtual function
    xcds: 8
    cus: 304
    memory_gib: 192
    hbm_gbs: 5325
    links: 7
    link_gbs: 64
    scratch_firmware: 177
    all_reduce_pass_gbs: 304
    sources: &gfx942_sources
      gfx, xcds, cus, memory_gib: rocm.docs.amd.com/en/latest/reference/gpu-arch-specs.html
      hbm_gbs: AMD's data sheet for the GPU
      links, link_gbs: rocm.blogs.amd.com/software-tools-optimization/mi300x-rccl-xgmi
      device_ids: github.com/ROCm/system-acceptance-docs; vLLM, vllm/platforms/rocm.py
      scratch_firmware: github.com/ROCm/rocm-systems, projects/rccl/src/rccl_wrap.cc
      all_reduce_pass_gbs: github.com/ROCm/system-acceptance-docs (8 GPUs, in place, 8 GiB)
    references:
      hbm_read:
        value: 3661
        what: AMD's pass mark for BabelStream Dot
        source: github.com/ROCm/system-acceptance-docs
      all_reduce_2: &gfx942_pair
        value: 45
        what: low end of the 45 to 48 that one link reaches
        source: rocm.blogs.amd.com/software-tools-optimization/mi300x-rccl-xgmi
      all_reduce_4: &gfx942_four
        value: 135
        what: three links at 45, derived
        source: rocm.blogs.amd.com/software-tools-optimization/mi300x-rccl-xgmi
      all_reduce_8:
        value: 314.8
        what: RCCL's documentation, 1 GiB
        source: github.com/ROCm/rocm-systems, projects/rccl/docs/how-to/running-rccl-tests.rst

  mi325x:
    name: MI325X
    gfx: gfx942
    device_ids: [0x74a5, 0x74b9]
    xcds: 8
    cus: 304
    memory_gib: 256
    hbm_gbs: 6000
    links: 7
    link_gbs: 64
    scratch_firmware: 177
    all_reduce_pass_gbs: 304
    sources: *gfx942_sources
    references:  # measured on MI300X, which has the same links
      all_reduce_2: *gfx942_pair
      all_reduce_4: *gfx942_four

  mi350x:
    name: MI350X
    gfx: gfx950
    device_ids: [0x75a0, 0x75b0]
    xcds: 8
    cus: 256
    memory_gib: 288
    hbm_gbs: 8000
    links: 7
    link_gbs: 76.8
    scratch_firmware: 24
    all_reduce_pass_gbs: 350
    sources: &gfx950_sources
      gfx, xcds, cus, memory_gib, hbm_gbs, links, link_gbs: rocm.docs.amd.com/en/latest/reference/gpu-arch/mi350.html
      device_ids: github.com/ROCm/system-acceptance-docs; AMD's GPU test runner
      scratch_firmware: github.com/ROCm/rocm-systems, projects/rccl/src/rccl_wrap.cc
      all_reduce_pass_gbs: github.com/ROCm/system-acceptance-docs (8 GPUs, in place, 8 GiB)
    references:
      all_reduce_8:
        value: 361.0
        what: AMD's acceptance example, 8 GiB
        source: github.com/ROCm/system-acceptance-docs

  mi355x:
    name: MI355X
    gfx: gfx950
    device_ids: [0x75a3, 0x75b3]
    xcds: 8
    cus: 256
    memory_gib: 288
    hbm_gbs: 8000
    links: 7
    link_gbs: 76.8
    scratch_firmware: 24
    all_reduce_pass_gbs: 350
    sources: *gfx950_sources
    references:
      all_reduce_2:
        value: 55.6
        what: ring, 64 MiB
        source: github.com/ROCm/rocm-systems, number 9049
      all_reduce_4:
        value: 155.8
        what: ring, 64 MiB
        source: github.com/ROCm/rocm-systems, number 9049
      all_reduce_8:
        value: 406.8
        what: Oracle's quick start, 8 GiB
        source: github.com/oracle-quickstart/oci-gpu-quickstarts, amd/MI355X
      alltoall_8:
        value: 360.7
        what: Oracle's quick start, 8 GiB
        source: github.com/oracle-quickstart/oci-gpu-quickstarts, amd/MI355X

# The GPU that a bare architecture name stands for.
architectures:
  gfx942: mi300x
  gfx950: mi355x

# GPUs that commtune can name, but does not judge.
others:
  - {name: MI210, device_ids: [0x740f, 0x7410], source: pci.ids}
  - {name: MI250, device_ids: [0x7408, 0x740c], source: pci.ids}
  - {name: MI300A, device_ids: [0x74a0], source: pci.ids}
  - {name: MI308X, device_ids: [0x74a2, 0x74b6], cus: 80, source: "github.com/ROCm/k8s-device-plugin, testdata"}
  - {name: H100 80GB HBM3, hbm_gbs: 3350, source: NVIDIA's H100 SXM data sheet}
