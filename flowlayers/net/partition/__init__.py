"""A net on several ranks: where each layer goes, the rewired graph, and one rank's plan of it."""
