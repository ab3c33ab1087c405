"""Dense MLA decode. Its Hopper kernels are variants of sparse attention's, and lie beside them."""
