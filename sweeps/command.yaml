# Your own program, tuned by a number that it prints. Start your file like this:
#
#   kind: command
#   command: python3 bench.py --batch 64
#   metric: Output token throughput
#   goal: higher
#   knobs:
#     GPU_MAX_HW_QUEUES:
#     MY_BLOCK_SIZE: {values: [unset, 64, 128]}
kind: command
trials: 24
