"""The reference, and the check of a kernel against it before the kernel's first use."""
