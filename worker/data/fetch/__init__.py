"""Getting at a data file's bytes: finding it, downloading it, caching it and reading pieces of it."""
