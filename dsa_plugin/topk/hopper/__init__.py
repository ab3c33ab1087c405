"""The top-k kernel for SM90. Only this file can be imported without the compiler."""

MAX_CLUSTER = 8
# The golden ratio in 24 bits, whose multiples spread evenly.
SAMPLE_JITTER = 0x9E3779
