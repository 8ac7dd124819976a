"""Result classes of the public functions. They store results and delegate computation."""
