"""The columns of the array of windows, which has a row for each image. The kernels and their callers share them."""

TOP, LEFT, HEIGHT, WIDTH, MIRRORED = range(5)
