"""The last import of the server that ranks are forked from."""

import gc

# Otherwise each rank's collector would walk, and so copy, all the libraries' objects.
gc.collect()
gc.freeze()
