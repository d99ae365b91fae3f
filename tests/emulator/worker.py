"""For Dask's `preload`: puts the emulator under a worker."""

import emulator

emulator.install()
