"""The top-k kernel for SM90. Only this file can be imported without the compiler."""

MAX_CLUSTER = 8
