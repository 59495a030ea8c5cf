"""From finished runs to numbers with intervals."""
