"""Every use of another library's private names, in one module for each. tests/test_libraries.py runs them all."""
