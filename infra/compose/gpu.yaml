# Gives the trainer and the local engine this machine's GPUs. Add it with `-f compose.yaml -f gpu.yaml`.
services:
  trainer: {gpus: all}
  engine: {gpus: all}
