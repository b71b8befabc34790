"""The kit that any library writes its plans, references and kernels with."""
