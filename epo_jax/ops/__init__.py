"""Array maths, free of networks and environments."""
