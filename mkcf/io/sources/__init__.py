"""Arrays as every format presents them, and the sources that read them in blocks."""
