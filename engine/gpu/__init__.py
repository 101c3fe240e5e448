"""What a GPU needs beside its kernels: a check of its software, copies that do not wait, and CUDA graphs."""
