"""purestep against plain PyTorch, torch.compile, Lightning, Accelerate and JAX. See __main__.py."""
