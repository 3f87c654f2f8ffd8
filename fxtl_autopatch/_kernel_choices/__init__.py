"""`sdpa_kernel`, `cudnn.flags` and their kin, whose switches C++ keeps for the whole process."""
