"""The devices that run Map, Reduce, Product and Gather. They know nothing of layers."""
