"""Running array kernels: compilation, placement, threads and the layouts of the rows."""
