"""Tensors to versions and back: choose bases, plan, reconstruct and verify."""
