# For a GPU of 12 GB, and 24 GB of RAM. The download is about 63 GB.
version: 1
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
quantize: int4 # rounds the 16-bit experts as they load
quantize_dense: int8
max_batch: 4 # each sequence has 50 MB of recurrent state
