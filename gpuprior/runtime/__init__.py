"""Where work runs: the device, this process's threads, or a Dask cluster."""
