"""The scoreboard: a layer's decode on our kernels and on the public ones, by one method in one run."""
