"""The camera model, meshes and radiance fields, with their readers and kernels."""
