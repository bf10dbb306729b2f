# How many hardware queues let communication overlap with compute.
# With --set recipe=serve.sh, never fewer than that recipe's streams need.
kind: overlap
tokens: 8192
decode_tokens: 64
hidden: 8192
layers: 8
