"""Other programs' files: the torch package's agents, and exported policies."""
