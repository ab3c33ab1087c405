"""What the CuTe DSL kernels share. Only `cache` can be imported without the compiler."""
