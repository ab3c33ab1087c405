"""What the Triton backends share: `launch` on the host, and `device`, which imports Triton, inside kernels."""
