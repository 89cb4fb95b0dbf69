"""Arrays in, arrays out: tensors that record a program, and the two back ends that run it."""
