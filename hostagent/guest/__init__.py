"""The daemon inside each sandbox. It is installed there as the package `guest`, so its imports are relative.

It has one thread, and no timer while nothing is asked of it. Work that could block for long goes to a child process.
"""
