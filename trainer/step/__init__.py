"""The mechanics of one optimizer update."""
